"""The `hf-attn` command's entry point, and what `--help` prints.

It lies beside the package, since importing that loads torch and transformers, which takes seconds.
"""

import argparse
import sys
from importlib import metadata

COMMANDS = {
    "inspect": "show what a model would learn from a file, without loading its weights",
    "train": "fine-tune a model on a file of samples",
    "eval": "measure a model's loss, perplexity and token accuracy on a file",
    "generate": "answer a prompt, or hold a conversation",
    "merge": "save an adapter and its base model as one plain model",
    "check": "compare a model's packed, padded and generated results with eager attention",
    "doctor": "say which attention backends work on this machine, and test them",
    "bench": "measure hf_attn beside the alternatives, on this machine",
}

DATA = """\
data:
  --data SOURCE...             files, folders, globs or names on the Hub
  --split NAME                 the split to read (train)
  --encoding NAME              that of text files, such as cp1252 (UTF-8)
  --columns OURS=YOURS...      your names for our columns: prompt=q completion=a
  --train_on WHAT              the tokens to learn: assistant, last, each_turn or all (assistant)
  --chat_template T            a Jinja file, a tokenizer's JSON file or another model's name
  --chat_template_kwargs JSON  variables for the template: '{"enable_thinking": false}'
  --max_pixels N               shrink an image that has more pixels than this
  --skip_bad_rows              skip and count broken rows instead of stopping
  --max_samples N              use only this many rows, drawn at random
  --max_length N               the longest sample (the model's context)
  --overlong WHAT              for a longer one: error, truncate, drop or split (error)
"""
HUB = """\
  --revision R                 the branch, tag or commit of a model on the Hub
  --trust_remote_code          run the model's own code
"""
TUNED = f"""\
  --model O                    a model or an adapter: a folder, or a name on the Hub
  --adapter A                  the adapter, if its base has moved to --model
{HUB}"""
DEVICE = """\
  --load_in_4bit               quantise the model's weights with bitsandbytes
  --bf16, --fp16, --use_cpu    the precision and the device (the best that this machine has)
"""

TRAIN = f"""\
usage: hf-attn train [RECIPE] --model M --data D --output_dir O [flags]

Fine-tune a model. RECIPE is a YAML file of flags, which the command line overrides, or one of:
dpo, fsdp, full, long, lora, moe, pretrain, qlora, quickstart, reasoning, vision. Defaults are in
parentheses, and a recipe may set others. For a first run, try: hf-attn train quickstart

model and folder:
  --model M                    a folder, or a name on the Hub
{HUB}\
  --adapter A                  go on training this adapter; M is then its base by default
  --add_tokens TOKEN...        add these tokens if they are new, and train their embeddings
  --train_vision               train the vision tower and its projector too
  --output_dir O               where the result, its checkpoints and its settings go
  --resume_from_checkpoint C   last, or a checkpoint's folder
  --overwrite                  replace the run that is in O
  --merge                      also save the adapter merged into its model, in O/merged
  --push_to_hub                upload the result, to --hub_model_id

{DATA}\
  --data_weights W...          the passes over each source in an epoch (1)
  --eval_data SOURCE...        samples to measure the loss on
  --holdout N|SHARE            or keep this many rows out of training for that
  --keep_copies_together false hold a row out even if a copy of it is trained on
  --template_date DATE         the date that a chat template prints (the run's first day)
  --streaming                  tokenise while training, in the file's order; needs --max_steps

LoRA:
  --lora_rank N                0 trains every weight (16)
  --lora_alpha N               the update is scaled by alpha / rank (the rank)
  --lora_dropout P             the dropout on LoRA's inputs (0)
  --lora_target_modules M...   the layers to adapt (all linear ones and experts, but no router)
  --lora_modules_to_save M...  modules to train whole, such as lm_head
  --lora_config JSON           any other setting of LoraConfig: '{{"use_dora": true}}'

preference pairs:
  --objective NAME             sft, or on pairs dpo, simpo or orpo (sft)
  --dpo_beta B                 how strongly the model is held to its reference (0.1)
  --dpo_loss sigmoid|ipo       DPO's own loss, or IPO's (sigmoid)
  --dpo_label_smoothing P      the fraction of pairs that is assumed to be mislabelled (0)
  --dpo_sft_weight W           the weight of a next-token loss on the chosen answers (0)
  --simpo_beta B               SimPO's scale on an answer's mean log-probability (2)
  --simpo_gamma G              the margin that SimPO asks for (0.5)
  --orpo_beta B                the weight of ORPO's odds ratio (0.1)

steps:
  --num_train_epochs N         the passes over the data (1); or give --max_steps N
  --tokens_per_step N          the size of an optimizer step, over all processes
  --group_column NAME          rows with the same value in this column share a step
  --learning_rate R            the peak rate (2e-4 with LoRA, 2e-5 without)
  --lr_scheduler_type NAME     linear, cosine, constant and others (linear)
  --warmup_steps N             a number of steps, or a fraction of them such as 0.03 (0)
  --weight_decay W, --seed N   (0, 42)
  --logging_steps N            how often the loss is logged (10); --report_to sends it on
  --eval_steps N               how often the held-out loss is measured (at the start and the end)
  --early_stopping_patience N  stop after N evaluations without a lower loss, and keep the best
  --save_steps N               how often a checkpoint is saved (500); see also --save_total_limit

memory and speed:
  --max_tokens N               the most tokens in one forward pass (chosen for the device)
  --quantise_experts false     with --load_in_4bit, leave a mixture's experts as they are
  --gradient_checkpointing     recompute activations instead of keeping them
  --share_prefixes false       compute a common prefix again for each sample
{DEVICE}\
  --shard                      shard the weights and the optimizer over the processes (FSDP2)
  --tp_size N                  split each layer over this many processes
  --expert_parallel N          spread a mixture's experts over this many processes
  --context_parallel           split long samples over the processes

--help_all lists every flag, with all those of transformers' TrainingArguments.
"""
INSPECT = f"""\
usage: hf-attn inspect [RECIPE] --model M --data D [flags]

Show what a model would learn from some data, and at what cost. No weights are loaded.

  --model M                    a folder, or a name on the Hub
  --show N                     the samples to print, with their targets marked (3)
  --ranks N                    the processes to plan the steps for (1)
  --gpu_memory GIB             estimate what each recipe takes on GPUs of this size
  --json                       print the same as JSON

{DATA}
It takes every flag and recipe of hf-attn train. --help_all lists them.
"""
EVAL = f"""\
usage: hf-attn eval --model O --data D [flags]

Measure the loss (the mean over targets), the perplexity and the token accuracy, or on preference
pairs the reward accuracy. The data is read as the run that made O read its own, unless a flag says
otherwise.

{TUNED}\
  --json                       print the same as JSON
  --generate                   also answer each prompt, and compare that with the data's reply
  --max_new_tokens N           the longest such answer (512)
  --answers FILE               write each prompt, reference and answer there, as JSON Lines
  --holdout N|SHARE            measure only the rows that train held out with this flag
  --max_tokens N               the most tokens in one forward pass (chosen for the device)
{DEVICE}
{DATA}
--help_all lists every flag.
"""
GENERATE = f"""\
usage: hf-attn generate --model O [--prompt TEXT] [flags]

Answer through the chat template. Without a prompt, each line of input is a turn of a conversation.

{TUNED}\
  --prompt TEXT                the user's message
  --image FILE...              pictures to ask about, which come before the first message
  --max_pixels N               shrink a picture that has more pixels than this (as the run did)
  --tools FILE                 a JSON list of the tools that the model may call
  --system TEXT                a system message
  --max_new_tokens N           the longest answer (512)
  --temperature T              0 is greedy (as the model's generation config says)
  --seed N                     for sampling (the run's)
  --chat_template T            a Jinja file, a tokenizer's JSON file or another model's name
  --chat_template_kwargs JSON  variables for the template: '{{"enable_thinking": false}}'
{DEVICE}"""
MERGE = f"""\
usage: hf-attn merge --model O --output_dir M

Save an adapter and its base model as one plain model, in the base's own dtype.

{TUNED}\
  --output_dir M               a new or empty folder
"""
HELP = {"train": TRAIN, "inspect": INSPECT, "eval": EVAL, "generate": GENERATE, "merge": MERGE}


def main(argv: list[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    read_command(argv, metadata.version("hf-attn"))
    from hf_attn.cli import main as cli

    return cli.run_as_program(argv)


def read_command(argv: list[str], version: str) -> str:
    """The command's name. If `argv` asks only for help or the version, this prints it and exits."""
    parser = argparse.ArgumentParser(prog="hf-attn", description="Fast, exact fine-tuning.")
    parser.add_argument("--version", action="version", version=f"hf-attn {version}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, summary in COMMANDS.items():
        commands.add_parser(name, help=summary)
    command: str = parser.parse_args(argv[:1]).command
    if command in HELP and {"-h", "--help"} & set(argv):
        print(HELP[command], end="")
        parser.exit()
    return command
