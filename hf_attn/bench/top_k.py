"""Top-k attention on a pack: a small DeepSeek-V3.2's attention layer, forward and backward."""

import random
from collections.abc import Iterator
from functools import partial

import torch
from transformers import AutoConfig, AutoModel

from hf_attn.bench.measure import Work, add_memory, race
from hf_attn.bench.setup import Setup
from hf_attn.bench.table import Table
from hf_attn.packing.collator import PackingCollator
from hf_attn.patches.apply import patch

TOKENS, SAMPLE, TOP_K = 8192, 512, 256  # Most samples are longer than k, so their keys are chosen.
SHAPE = {
    "vocab_size": 128,
    "num_hidden_layers": 1,
    "hidden_size": 256,
    "intermediate_size": 64,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "q_lora_rank": 128,
    "kv_lora_rank": 64,
    "qk_nope_head_dim": 32,
    "qk_rope_head_dim": 32,
    "v_head_dim": 32,
    "index_n_heads": 8,
    "index_head_dim": 64,
}


def run(setup: Setup) -> Iterator[Table]:
    tokens, sample, k = (setup.scaled(size) for size in (TOKENS, SAMPLE, TOP_K))
    prepare = partial(_prepare, setup.device, sample, k)
    contenders = {
        "stock": partial(prepare, tokens, False),
        "hf_attn": partial(prepare, tokens, True),
    }
    title = f"a DeepSeek-V3.2 layer on {tokens:,} tokens in samples of about {sample}, k = {k}"
    table = race(title, {name: build() for name, build in contenders.items()}, setup.rounds)
    if setup.memory:
        larger = {
            f"hf_attn, {n} times the tokens": partial(prepare, n * tokens, True) for n in (2, 4)
        }
        add_memory(table, contenders | larger, setup.device)
    yield table


def _prepare(device: torch.device, sample: int, k: int, tokens: int, patched: bool) -> Work:
    config = AutoConfig.for_model("deepseek_v32", index_topk=k, **SHAPE)
    model = AutoModel.from_config(config, attn_implementation="sdpa").to(device).train()
    rng, lengths = random.Random(0), list[int]()
    while (room := tokens - sum(lengths)) > 0:
        lengths.append(min(room, rng.randint(sample // 2 + 1, 3 * sample // 2)))
    batch = PackingCollator()([rng.choices(range(128), k=length) for length in lengths])
    inputs = {name: value.to(device) for name, value in batch.items() if name != "labels"}
    if patched:
        patch(model)
    else:  # These keep the stock indexer within each sample.
        inputs["cu_seq_lens_q"] = inputs["cu_seq_lens_k"] = inputs.pop("seq_info").cu_seqlens_q
    return lambda: model(**inputs, use_cache=False).last_hidden_state.square().mean().backward()
