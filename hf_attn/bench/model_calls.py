"""Benchmarks of a model that is called without a trainer, stock and with hf_attn."""

import random
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import AutoConfig, AutoModel, Cache, PreTrainedModel

from hf_attn.bench.measure import Table, Work, add_memory, race, require_agreement
from hf_attn.bench.setup import Setup, lengths_of, padded_batch
from hf_attn.integration.entry import attach
from hf_attn.packing.collator import PackingCollator
from hf_attn.patches.apply import patch

UNEVEN_PROMPTS = (512, 40, 200, 90)
DECODED_TOKENS = 8

# Most samples are longer than k, so their keys are chosen.
PACK_TOKENS, SAMPLE_TOKENS, TOP_K = 8192, 512, 256
SMALL_DEEPSEEK = {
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


@torch.no_grad()
def bench_decoding(setup: Setup) -> Iterator[Table]:
    """Decoding, and a left-padded prefill of uneven prompts, against stock SDPA."""
    # One model for both: two copies of the weights differ in speed by where they lie in memory.
    model, uneven = setup.base, tuple(map(setup.scaled, UNEVEN_PROMPTS))
    attach(model)  # The hooks do nothing under SDPA, so switching takes no time.

    def using(attention: str, work: Work) -> None:
        before, model.config._attn_implementation = model.config._attn_implementation, attention
        work()
        model.config._attn_implementation = before

    def measure(title: str, work: Work, rounds: int) -> Table:
        return race(title, {x: partial(using, x, work) for x in ("sdpa", "hf_attn")}, rounds)

    for lengths in ((setup.scaled(128),), uneven):
        mask = torch.arange(max(lengths), 0, -1) <= torch.tensor(lengths)[:, None]
        mask = mask.to(setup.device)
        title = f"decoding {DECODED_TOKENS} tokens after prompts of {lengths}"
        yield measure(title, partial(_decode, model, mask, _prefill(model, mask)), 5 * setup.rounds)
    yield measure(f"left-padded prefill of {uneven}", partial(_prefill, model, mask), setup.rounds)


def _prefill(model: PreTrainedModel, mask: Tensor) -> Any:
    positions = (mask.cumsum(dim=1) - 1).clamp(min=0)
    output = model(positions % 100, attention_mask=mask, position_ids=positions, logits_to_keep=1)
    return next(value for value in output.values() if hasattr(value, "crop"))


def _decode(model: PreTrainedModel, mask: Tensor, cache: Cache) -> None:
    for _ in range(DECODED_TOKENS):
        positions = mask.sum(dim=1, keepdim=True)
        mask = torch.nn.functional.pad(mask, (0, 1), value=True)
        model(positions % 100, attention_mask=mask, position_ids=positions, past_key_values=cache)
    cache.crop(-DECODED_TOKENS)


def bench_patch(setup: Setup) -> Iterator[Table]:
    """One LoRA training loop over padded batches, stock and with `hf_attn.patch`."""
    losses: dict[str, list[float]] = {"stock": [], "hf_attn.patch": []}
    contenders = {way: partial(_prepare_loop, setup, way != "stock", losses[way]) for way in losses}
    title = f"padded batches of {setup.batch_size}: {sum(lengths_of(setup.typical_rows)):,} tokens"
    table = race(title, {way: prepare() for way, prepare in contenders.items()}, setup.rounds)
    difference = max(abs(a / b - 1) for a, b in zip(*losses.values(), strict=True))
    require_agreement("the patched loss", difference, setup.tolerance)
    yield add_memory(table, contenders, setup.device) if setup.memory else table


def _prepare_loop(setup: Setup, patched: bool, losses: list[float]) -> Work:
    model, size, rows = setup.with_lora().train(), setup.batch_size, setup.typical_rows
    model = patch(model) if patched else model
    optimizer = torch.optim.AdamW([x for x in model.parameters() if x.requires_grad], lr=2e-4)
    batches = [padded_batch(rows[start : start + size]) for start in range(0, len(rows), size)]

    def work() -> None:
        for batch in batches:
            loss = model(**{k: x.to(setup.device) for k, x in batch.items()}, use_cache=False).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.item())

    return work


def bench_top_k(setup: Setup) -> Iterator[Table]:
    """A small DeepSeek-V3.2's top-k attention layer on a pack, forward and backward."""
    tokens, sample, k = (setup.scaled(size) for size in (PACK_TOKENS, SAMPLE_TOKENS, TOP_K))
    prepare = partial(_prepare_top_k, setup.device, sample, k)
    contenders = {way: partial(prepare, tokens, way != "stock") for way in ("stock", "hf_attn")}
    title = f"a DeepSeek-V3.2 layer on {tokens:,} tokens in samples of about {sample}, k = {k}"
    table = race(title, {name: build() for name, build in contenders.items()}, setup.rounds)
    contenders["hf_attn, 4 times the tokens"] = partial(prepare, 4 * tokens, True)
    yield add_memory(table, contenders, setup.device) if setup.memory else table


def _prepare_top_k(device: torch.device, sample: int, k: int, tokens: int, patched: bool) -> Work:
    config = AutoConfig.for_model("deepseek_v32", index_topk=k, **SMALL_DEEPSEEK)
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
