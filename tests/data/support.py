"""Files, conversations and tokenizers that the tests of loading share."""

import copy
import csv
import io
import json
import re
from importlib.util import find_spec
from itertools import groupby
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

TRL_TEMPLATES = Path(find_spec("trl").origin).parent / "chat_templates"
# What the assistant writes is between GO and STOP. They become nothing for the code under test, and
# generation marks for the oracle, which is transformers' own assistant mask.
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.role == 'assistant' %}GO{{ m.content }}<|im_end|>STOP"
    "{% else %}{{ m.content }}<|im_end|>{% endif %}{{ '\n' }}{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
LLAMA3 = (
    "{{ bos_token }}{% for m in messages %}<|head|>{{ m.role }}<|/head|>\n\n"
    "{% if m.role == 'assistant' %}GO{{ m.content | trim }}<|eot_id|>STOP"
    "{% else %}{{ m.content | trim }}<|eot_id|>{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}<|head|>assistant<|/head|>\n\n{% endif %}"
)
MISTRAL = (  # No generation prompt, and the system text moves to the last user message.
    "{% set users = messages | selectattr('role', 'eq', 'user') | list %}{{ bos_token }}"
    "{% for m in messages %}{% if m.role == 'user' %}[INST] "
    "{% if m is sameas users[-1] and messages[0].role == 'system' %}"
    "{{ messages[0].content }}\n\n{% endif %}{{ m.content }}[/INST]"
    "{% elif m.role == 'assistant' %}GO{{ ' ' + m.content | trim }}</s>STOP{% endif %}{% endfor %}"
)
QWEN3 = (  # Reasoning stays only after the last user message, where it is added if missing.
    "{% set ns = namespace(last=0) %}{% for m in messages %}{% if m.role == 'user' %}"
    "{% set ns.last = loop.index %}{% endif %}{% endfor %}"
    "{% if tools %}<|im_start|>system\n{{ tools | tojson }}<|im_end|>\n{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.role == 'assistant' %}GO"
    "{% set parts = m.content.split('</think>') %}{% if loop.index > ns.last %}<think>\n"
    "{{ parts[0].split('<think>')[-1] | trim if parts[1:] else m.reasoning_content }}\n</think>\n\n"
    "{% endif %}{{ parts[-1].lstrip() }}{% for c in m.tool_calls %}"
    "<call>{{ c.function.name }}{{ c.function.arguments | tojson }}</call>{% endfor %}"
    "<|im_end|>STOP{% else %}{{ m.content }}<|im_end|>{% endif %}{{ '\n' }}{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
SPECIAL = ["<s>", "</s>", "<|head|>", "<|/head|>", "<|eot_id|>", "[INST]", "[/INST]"]


def styled(tokenizer, template, *, marks=False):
    tokenizer = copy.deepcopy(tokenizer)
    tokenizer.add_special_tokens({"bos_token": "<s>"})
    tokenizer.add_tokens(SPECIAL, special_tokens=True)
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        single="<s> $A", special_tokens=[("<s>", tokenizer.bos_token_id)]
    )
    go, stop = ("{% generation %}", "{% endgeneration %}") if marks else ("", "")
    tokenizer.chat_template = template and template.replace("GO", go).replace("STOP", stop)
    return tokenizer


def chat(*contents):
    roles = ["user", "assistant"] * len(contents)
    return [{"role": role, "content": text} for role, text in zip(roles, contents, strict=False)]


def runs(labels, tokenizer):
    return [tokenizer.decode(list(run)) for real, run in groupby(labels, (-100).__ne__) if real]


def as_jsonl(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def write_jsonl(path, rows):
    path.write_text(as_jsonl(rows), encoding="utf-8")
    return path


def as_table(rows, **dialect):
    writer = csv.DictWriter(text := io.StringIO(), rows[0], lineterminator="\n", **dialect)
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


def ids(data):
    return [row["input_ids"] for row in data]


def learnt(rows, tokenizer):
    return [run for row in rows for run in runs(row["labels"], tokenizer)]


def byte_tokenizer(template, eos="<|im_end|>", *, special=True):
    """One token a byte, and one for each tag of the template, which may name one of TRL's."""
    if "{" not in template:
        template = (TRL_TEMPLATES / f"{template}.jinja").read_text("utf-8")
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    bpe = Tokenizer(models.BPE({piece: n for n, piece in enumerate(alphabet)}, []))
    bpe.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    bpe.decoder = decoders.ByteLevel()
    tags = re.findall(r"<[|\uff5c/]?[^\s<>{}'\"+=,]+>|\[/?[A-Z_]{4,}\]", template)
    (bpe.add_special_tokens if special else bpe.add_tokens)(sorted(set(tags)))
    return PreTrainedTokenizerFast(
        tokenizer_object=bpe, bos_token="<s>", eos_token=eos, chat_template=template
    )
