"""What every rank checks: samples cut over the ranks, and prefixes carried on each of them."""

import random
from contextlib import contextmanager
from itertools import chain
from unittest.mock import patch as spy

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from accelerate import Accelerator
from torch.nn.parallel import DistributedDataParallel

import hf_attn
from hf_attn.checks.tiny import random_model
from hf_attn.training.objectives.preference import DPO
from tests.experts import ranks as experts
from tests.helpers import assert_same, tiny_config
from tests.parallel import attention
from tests.parallel.steps import (
    assert_same_gradient,
    assert_step_is_exact,
    checkpointing,
    forward_sizes,
    gradient,
    logprobs_alone,
    one_step,
    random_rows,
    tiny,
    with_labels,
)
from tests.parallel.trees import deep_tree, distinct_tokens, episode
from tests.short_runs import arguments, assert_same_weights, mean_loss, weights

CASES = {}
SLICED = {"context_parallel": True, "max_tokens": 16}
# Grouped heads; a window; windows, softcap; windows, sinks, experts; a window, experts.
FAMILIES = ["llama", "mistral", "gemma2", "gpt_oss", "mixtral"]


def on(*counts):
    return lambda case: CASES.setdefault(case.__name__, (case, counts))[0]


def prepare():
    """What all launches share."""
    for family in FAMILIES:
        hf_attn.patch(tiny(family, lora=family == "llama"))
    experts.prepare()


@contextmanager
def exchanges():
    with spy.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as collective:
        yield collective


def from_all(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def loader_and_model(rows, model=None, **settings):
    model = hf_attn.patch(tiny() if model is None else model).train()
    settings = {"tokens_per_step": 10**6, **SLICED, **settings}
    return hf_attn.PackedLoader(rows, model, Accelerator(cpu=True), **settings), model


on(2, 3)(attention.slices_attend_as_whole_samples_do)
on(2)(attention.a_rank_keeps_only_its_own_keys_for_the_backward)
on(3)(experts.the_router_loss_is_that_of_the_whole_step)
on(2)(experts.spread_experts_learn_as_on_one_rank)
on(2)(experts.spread_experts_take_a_reference_pass)
on(2)(experts.the_command_gives_the_same_adapter_with_spread_experts)
on(2)(experts.each_rank_knows_what_all_experts_received)
on(2)(experts.checkpoints_move_between_spread_and_whole_experts)


@on(1, 2, 3)
def a_sliced_step_equals_each_sample_alone(rank, ranks, _):
    for number in range(3) if ranks == 1 else range(5 * ranks, 5 * ranks + 5):
        rng = random.Random(number)
        cap, family = rng.choice([7, 16, 25]), FAMILIES[number % 5]
        longest = rng.choice([cap + 1, max(ranks, 2) * cap, ranks * cap + 9])
        lengths = [longest, *rng.choices([2, 3, 6, cap, cap + 3], k=rng.choice([0, 1, 5]))]
        settings = {**SLICED, "max_tokens": cap, "ddp_bucket_cap_mb": 0.01, **checkpointing(number)}
        ways = {"lora": number % 5 == ranks - 1, "fsdp": number % 2 == 1}
        sizes = assert_step_is_exact(family, random_rows(lengths, number), settings, **ways)
        assert max(sizes)[0] <= max(cap, -(-max(lengths) // ranks)), (number, sizes)


@on(2)
def under_autocast_keys_travel_in_half_precision(rank, ranks, _):
    rows, eager = random_rows([30, 7]), tiny(attn_implementation="eager")
    ((step,), model) = loader_and_model(rows, max_tokens=20)
    with exchanges() as collective:
        for batch, weight in step.accumulate(model):
            with torch.autocast("cpu", torch.bfloat16):
                loss = model(**batch).loss
            (loss * weight / ranks).backward()
    assert {call.args[1].dtype for call in collective.call_args_list} == {torch.bfloat16}
    name = "model.layers.0.self_attn.k_proj.weight"
    dist.all_reduce(ours := model.get_parameter(name).grad)
    assert_same(ours, gradient(eager, mean_loss(eager, rows))[name], 5e-2)


@on(3)
def ranks_without_a_slice_or_a_target_join_in(rank, ranks, _):
    ids = random_rows([24])[0]["input_ids"]
    last_only = {"input_ids": ids, "labels": [-100] * 23 + ids[-1:]}
    for fsdp in (False, True):
        assert_step_is_exact("mistral", [last_only], SLICED, fsdp=fsdp)
        sizes = assert_step_is_exact(
            "llama", random_rows([2]), SLICED | {"max_tokens": 1}, fsdp=fsdp
        )
        assert sorted(from_all(sizes[0])) == [(1, True), (1, True), (2, True)]


@on(2)
def packed_rows_and_shared_prefixes_are_sliced_too(rank, ranks, _):
    parts = random_rows([9, 14, 2, 6])
    packed = {key: [x for row in parts for x in row[key]] for key in ("input_ids", "labels")}
    packed["position_ids"] = [n for row in parts for n in range(len(row["labels"]))]
    group = with_labels([[*range(3, 15), n, n] for n in range(20, 28)], 0)
    model, eager = tiny("mistral"), tiny("mistral", attn_implementation="eager")
    sizes = forward_sizes(model)
    ours = one_step(model, [packed, *group], SLICED | {"share_prefixes": True})[1]
    assert_same_gradient(ours, gradient(eager, mean_loss(eager, parts + group)))
    assert max(sizes)[0] <= 16 and sum(n for n, trained in sizes if trained) <= 16 + 11 + 12


@on(2, 3)
def a_loop_of_ones_own_is_exact_with_weights_that_one_rank_uses(rank, ranks, _):
    rows, eager = random_rows([30, 5, 3]), tiny(attn_implementation="eager")
    loader, model = loader_and_model(rows)
    layer = model.model.layers[1].mlp
    layer.extra = torch.nn.Parameter(torch.zeros(()))
    layer.register_forward_hook(lambda mlp, _, out: out + 0 * mlp.extra if rank else out)
    wrapped = DistributedDataParallel(model, bucket_cap_mb=0.001, find_unused_parameters=True)
    (step,), total = loader, 0
    # On NCCL, DDP's reduction and an exchange of keys in one pass could wait for each other.
    assert [batch.remote is None for batch in step.micro_batches[-2:]] == [False, True]
    for _ in range(2):  # DDP makes its buckets anew after the first backward.
        model.zero_grad()
        for batch, weight in step.accumulate(wrapped):
            (loss := wrapped(**batch).loss * weight).backward()
            total += loss.item() / 2 / ranks
    ours = {name: x.grad for name, x in model.named_parameters() if "extra" not in name}
    assert_same_gradient(ours, gradient(eager, expected := mean_loss(eager, rows)))
    assert sum(from_all(total)) == pytest.approx(expected.item(), rel=1e-5)
    assert (sum(step.metadata.samples), sum(step.metadata.tokens)) == (3, 38)


@on(2)
def only_a_step_with_a_slice_exchanges_keys(rank, ranks, _):
    for lengths, calls in (([9, 8, 4, 5], 0), ([60], 2), ([60, 58], 0)):
        ((step,), model) = loader_and_model(random_rows(lengths), max_tokens=64)
        with exchanges() as collective, torch.no_grad():
            [model(**batch) for batch, _ in step.accumulate(model)]
        assert collective.call_count == calls


@on(3)
def each_samples_logprobs_reach_one_rank_and_each_tokens_its_own(rank, ranks, _):
    rows = [row | {"number": n} for n, row in enumerate(random_rows([40, 21, 5, 3]))]
    eager, sums, tokens = tiny(attn_implementation="eager"), [], []
    ((step,), model) = loader_and_model(rows, keep_columns=["number"])
    for batch, _ in step.accumulate(model):
        sums += hf_attn.sequence_logprobs(model, batch).tolist()
        logprobs, targets = hf_attn.token_logprobs(model, batch), batch["labels"] != -100
        if not batch["seq_info"].segments.filler:
            tokens += zip(
                batch["number"][targets].tolist(), logprobs[targets].tolist(), strict=True
            )
    alone = [logprobs_alone(eager, row) for row in rows]
    expected = sorted((n, x) for n, row in enumerate(alone) for x in row.tolist() if x)
    assert_same(torch.tensor(sorted(chain(*from_all(tokens)))), torch.tensor(expected))
    assert sorted(chain(*from_all(sums))) == pytest.approx(sorted(x.sum().item() for x in alone))


@on(2)
def a_token_loss_sees_each_targets_own_columns(rank, ranks, _):
    rows = random_rows([29, 18, 4])
    rows = [row | {"scale": [n % 5 - 1.5 for n in row["input_ids"]]} for row in rows]
    eager, settings = tiny(attn_implementation="eager"), SLICED | {"keep_columns": ["scale"]}
    ours = one_step(tiny(), rows, settings, token_loss=lambda x, kept: -x * kept["scale"])[1]
    total = sum(-(logprobs_alone(eager, row) * torch.tensor(row["scale"])).sum() for row in rows)
    count = sum(label != -100 for row in rows for label in row["labels"])
    assert_same_gradient(ours, gradient(eager, total / count))


@on(2, 3)
def dpo_takes_its_sigmoid_of_whole_samples(rank, ranks, _):
    sides = list(zip(random_rows([25, 4, 9], 1), random_rows([6, 3, 12], 2), strict=True))
    rows = [
        {
            f"{side}_{key}": x[key]
            for side, x in zip(("chosen", "rejected"), pair, strict=True)
            for key in x
        }
        for pair in sides
    ]
    for lora in (True, False):
        eager, reference = (
            tiny(lora=lora, attn_implementation="eager"),
            tiny().requires_grad_(False),
        )
        ratios = [
            [(logprobs_alone(eager, x) - logprobs_alone(reference, x)).sum() for x in pair]
            for pair in sides
        ]
        loss = sum(-F.logsigmoid(0.1 * (good - bad)) for good, bad in ratios) / len(rows)
        with exchanges() as collective:
            ours = one_step(tiny(lora=lora, fsdp=ranks == 3), rows, SLICED, objective=DPO())[1]
        assert_same_gradient(ours, gradient(eager, loss))
        assert collective.called


@on(3)
def evaluation_is_sliced_and_predictions_are_whole(rank, ranks, folder):
    rows, eager = random_rows([41, 5, 20]), tiny("mistral", attn_implementation="eager")
    sizes = forward_sizes(model := tiny("mistral"))
    trainer = hf_attn.PackedTrainer(model, arguments(folder, **SLICED))
    assert trainer.evaluate(rows)["eval_loss"] == pytest.approx(mean_loss(eager, rows).item(), 1e-5)
    assert max(sizes)[0] <= 16
    logits = torch.tensor(trainer.predict(rows).predictions)
    assert_same(logits[0], eager(torch.tensor([rows[0]["input_ids"]])).logits[0])


@on(2)
def a_run_resumes_with_slicing_on_or_off(rank, ranks, folder):
    def train(name, sliced, resume=None):
        saving = {"save_strategy": "steps", "save_steps": 1, "max_steps": 3, "max_tokens": 16}
        args = arguments(folder / name, **saving, context_parallel=sliced)
        trainer = hf_attn.PackedTrainer(tiny(), args, None, random_rows([30, 9, 4, 21, 7, 25]))
        trainer.train(resume and folder / resume)
        return weights(trainer.model)

    unbroken = train("off", False)
    assert_same_weights(train("on", True, "off/checkpoint-1"), unbroken)
    assert_same_weights(train("off again", False, "on/checkpoint-2"), unbroken)


@on(2)
def what_cannot_be_sliced_is_refused_before_the_first_step(rank, ranks, folder):
    def refused(model, message, **settings):
        sizes = forward_sizes(model)
        with pytest.raises(ValueError, match=message):
            one_step(model, random_rows([5, 6]), SLICED | settings)
        assert not sizes

    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    refused(tiny(rope_parameters=rope), "dynamic RoPE.*context_parallel")
    refused(random_model(tiny_config("qwen3_next"), "sdpa"), "recurrent layers.*context_parallel")
    refused(tiny(), "NEFTune", neftune_noise_alpha=5)
    refused(tiny(), "label_smoothing_factor", label_smoothing_factor=0.1)
    image = {"pixel_values": torch.zeros(4, 3), "image_grid_thw": [[1, 2, 2]]}
    row = {"input_ids": [5, 6, 7], "position_ids": [0, 1, 2], **image}
    with pytest.raises(ValueError, match=r"row 0 has an image.*context_parallel"):
        loader_and_model([row], random_model(tiny_config("qwen2_vl"), "sdpa"))
    model = tiny()
    if rank:
        model.gradient_checkpointing_enable()
    with pytest.raises(ValueError, match="checkpoint the same layers"):
        list(loader_and_model(random_rows([5]), model)[0])


@on(2, 3)
def carried_prefixes_equal_each_sample_alone(rank, ranks, _):
    previews = 0
    for number in range(3 * ranks, 3 * ranks + 3):
        rows = with_labels(deep_tree(number, count=9 * ranks), number)
        settings = {"share_prefixes": True, "max_tokens": 6 + number, **checkpointing(number)}
        sizes = assert_step_is_exact(FAMILIES[number % 3], rows, settings, fsdp=number % 2 == 1)
        previews += sum(not trained for _, trained in sizes)
    assert previews >= 3


@on(2)
def one_long_episode_is_divided_over_the_ranks(rank, ranks, _):
    rows = episode(12, reasoned=14)
    sizes = assert_step_is_exact("llama", rows, {"share_prefixes": True, "max_tokens": 32})
    trained = sum(tokens for tokens, has_gradients in sizes if has_gradients)
    assert 0.5 < trained / distinct_tokens([row["input_ids"] for row in rows]) < 0.8


@on(2)
def weights_that_some_ranks_or_none_use_train_as_on_one_process(rank, ranks, _):
    def with_extra_weights(model):
        """One is never used, and the other only by the samples that begin with token 50."""
        model.never, model.rarely = (torch.nn.Parameter(torch.ones(64)) for _ in range(2))
        model.get_input_embeddings().register_forward_hook(
            lambda _, ids, out: out * model.rarely if ids[0][0, 0] == 50 else out
        )
        return model

    rows = with_labels([[50, 6, 7, 8, 9, 5], [9, 8, 7, 6, 5], [4, 5, 6, 7], [3, 4, 5]], 0)
    eager = with_extra_weights(tiny(attn_implementation="eager"))
    expected = gradient(eager, loss := mean_loss(eager, rows))
    for number in range(3):
        settings = {"max_tokens": 6, "logging_steps": 9, **checkpointing(number)}
        trainer, ours = one_step(with_extra_weights(tiny()), rows, settings)
        assert_same_gradient(ours, expected)
        assert trainer.state.log_history[-1]["train_loss"] == pytest.approx(loss.item(), rel=1e-5)
    decayed = one_step(
        with_extra_weights(tiny()), rows, {"weight_decay": 0.5, "optim": "adamw_torch"}
    )[1]
    assert not decayed["never"].any() and decayed["rarely"].all()
