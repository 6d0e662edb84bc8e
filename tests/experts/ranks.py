"""What every rank checks of a mixture. `tests/parallel/cases.py` lists these for its launches."""

import shutil
from unittest import mock

import torch
from safetensors.torch import load_file
from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerFast

import hf_attn
from hf_attn.cli.main import main
from hf_attn.runs import hub
from hf_attn.training.objectives.preference import DPO
from tests.cli.support import write
from tests.experts.support import BALANCED, lora_on_experts, loss_of_one_forward, mixture, saved
from tests.parallel.steps import assert_same_gradient, gradient, one_step, random_rows, with_labels
from tests.parallel.trees import deep_tree
from tests.short_runs import arguments, assert_same_weights, dataset, mean_loss, pairs, weights


def prepare():
    """Once the ranks have joined, only the first would save the models."""
    for family in ("qwen3_moe", "gpt_oss"):
        mixture(family)


def the_router_loss_is_that_of_the_whole_step(rank, ranks, _):
    for rows, settings in (
        (random_rows([9]), {}),  # which leaves ranks idle
        (random_rows([30, 2, 7, 9]), {"context_parallel": True, "max_tokens": 16}),
        (with_labels(deep_tree(4), 4), {"share_prefixes": True, "max_tokens": 12}),
    ):
        model, eager = (mixture(**BALANCED) for _ in range(2))
        trainer, ours = one_step(model, rows, settings)
        assert_same_gradient(ours, gradient(eager, loss := loss_of_one_forward(eager, rows)))
        assert abs(trainer.state.log_history[0]["loss"] - loss.item()) < 2e-4


def spread_experts_learn_as_on_one_rank(rank, ranks, _):
    settings = {"expert_parallel": 2, "max_tokens": 16}
    model, eager = (mixture(**BALANCED) for _ in range(2))
    rows = random_rows([30, 2, 7, 9])
    _, ours = one_step(model, rows, settings | {"context_parallel": True})
    assert_same_gradient(ours, gradient(eager, loss_of_one_forward(eager, rows)))
    stack = model.model.layers[0].mlp.experts.down_proj
    assert len(stack.to_local()) * ranks == len(stack)

    model, eager = (lora_on_experts(mixture("gpt_oss")) for _ in range(2))
    rows = random_rows([9, 14, 11])
    _, ours = one_step(model, rows, settings | {"gradient_checkpointing": True})
    assert_same_gradient(ours, gradient(eager, mean_loss(eager, rows)))
    assert mean_loss(model, rows).isfinite()  # It is no longer patched, and must still run.


def spread_experts_take_a_reference_pass(rank, ranks, _):
    _, expected = one_step(lora_on_experts(mixture()), pairs(3), {}, objective=DPO())
    _, ours = one_step(
        lora_on_experts(mixture()), pairs(3), {"expert_parallel": 2}, objective=DPO()
    )
    assert_same_gradient(ours, expected)


def each_rank_knows_what_all_experts_received(rank, ranks, folder):
    class Trainer(hf_attn.PackedTrainer):
        def training_step(self, model, step, *others):
            self.metadata = step.metadata
            return super().training_step(model, step, *others)

    eager, rows = mixture(), random_rows([9])
    args = arguments(folder, max_steps=1, expert_parallel=2)
    (trainer := Trainer(mixture(), args, None, rows)).train()
    logits = eager(torch.tensor([rows[0]["input_ids"]]), output_router_logits=True).router_logits
    owners = torch.cat(logits).topk(2).indices // (eager.config.num_experts // 2)
    expected = owners.flatten().bincount(minlength=ranks).tolist()
    assert trainer.metadata.expert_tokens == tuple(expected)


def checkpoints_move_between_spread_and_whole_experts(rank, ranks, folder):
    def run(name, size, lora, resume=None):
        settings = {"max_steps": 2, "save_strategy": "steps", "save_steps": 1, "max_grad_norm": 0.5}
        args = arguments(folder / name, expert_parallel=size, **settings)
        model = lora_on_experts(mixture()) if lora else mixture()
        hf_attn.PackedTrainer(model, args, None, dataset()).train(resume)
        torch.distributed.barrier()
        return weights(model)

    for lora in (False, True):
        expected = run(f"{lora}-whole", 1, lora)
        assert_same_weights(run(f"{lora}-spread", 2, lora), expected)
        for size, layout in ((1, "spread"), (2, "whole")):
            checkpoint = folder / f"{lora}-{layout}" / "checkpoint-1"
            assert_same_weights(run("resumed", size, lora, checkpoint), expected)


def the_command_gives_the_same_adapter_with_spread_experts(rank, ranks, folder):
    if rank == 0:
        shutil.copytree(saved("qwen3_moe").name, folder / "base")
        words = Tokenizer(models.WordLevel({str(n): n for n in range(100)}, unk_token="1"))
        tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, eos_token="2")
        tokenizer.save_pretrained(folder / "base")
        write(folder / "rows.jsonl", dataset(5))
    flags = f"--model {folder}/base --data {folder}/rows.jsonl --use_cpu --max_steps 2 --optim sgd"
    for size in (1, 2):
        torch.distributed.barrier()
        own = f"--learning_rate 0.3 --expert_parallel {size} --output_dir {folder}/{size}"
        with mock.patch.object(hub, "_plot", lambda *given: given[-1].write_text(hub.SIGNATURE)):
            assert main(f"train moe {flags} {own}".split()) == 0
    torch.distributed.barrier()
    whole, spread = (load_file(f"{folder}/{size}/adapter_model.safetensors") for size in (1, 2))
    assert all(weight.any() for weight in whole.values())
    assert_same_weights(spread, whole)
