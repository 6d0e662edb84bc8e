import random

import pytest
import torch
import torch.nn.functional as F
from peft import LoraConfig, get_peft_model

import hf_attn
from hf_attn import PackingCollator, patch, sequence_logprobs
from hf_attn.attention.backends import sdpa_blocks
from hf_attn.checks.tiny import random_model
from hf_attn.loss import chunked
from tests.helpers import (
    assert_equals_alone,
    assert_same,
    assert_same_gradients,
    labelled,
    logits_alone,
    model_pair,
    pad,
    patched_pair,
    random_samples,
    tiny_config,
)
from tests.models.support import LOADABLE

SHARED = PackingCollator(share_prefixes=True)
QUIET = {"gpt2": {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0}}


def random_tree(seed, count=7):
    """Nested prefixes, twins, samples that are prefixes of others, and strangers."""
    rng, samples = random.Random(seed), []
    for _ in range(count):
        stem = rng.choice([[], *samples, *samples])
        stem = stem[: rng.choice([len(stem), rng.randint(0, len(stem))])]
        samples.append(stem + rng.choices(range(3, 100), k=rng.choice([0, 1, 3, 6])) or [7, 8])
    return [torch.tensor(sample) for sample in samples]


def distinct(samples):
    return len({tuple(ids[: n + 1].tolist()) for ids in samples for n in range(len(ids))})


def logprobs_alone(eager, samples):
    return torch.stack(
        [-F.cross_entropy(logits_alone(eager, [x])[:-1], x[1:], reduction="sum") for x in samples]
    )


@pytest.mark.parametrize("seed", range(25))
def test_a_random_tree_is_computed_once_and_equals_each_sample_alone(seed):
    model, eager = patched_pair(["llama", "mistral", "qwen2"][seed % 3])
    if seed % 2:
        model.gradient_checkpointing_enable({"use_reentrant": seed % 4 == 1})
    samples = random_tree(seed)
    batch = SHARED(samples)
    assert batch["input_ids"].shape == (1, distinct(samples))
    with hf_attn.observe(model) as forwards:
        logits = model(**batch, return_logits=True).logits[0]
    assert forwards[0].num_real_tokens == distinct(samples)
    assert forwards[0].mode is hf_attn.ForwardMode.EXTEND
    assert_equals_alone(model, logits, eager, samples)


@pytest.mark.parametrize("family", LOADABLE)
def test_every_family_has_the_unshared_loss_and_gradients(family):
    settings = QUIET.get(family, {}) | ({"floor_scale": 64} if family == "llama4_text" else {})
    model, eager = patched_pair(family, **settings)
    samples = random_tree(3)
    routed = {"output_router_logits": True} if hasattr(model, "router_aux_loss_coef") else {}
    with hf_attn.observe(model) as forwards:
        ours = model(**SHARED(samples), **routed).loss
    theirs = eager(**labelled(samples), **routed).loss
    assert forwards[0].num_real_tokens == distinct(samples) < sum(map(len, samples))
    assert_same(ours, theirs)
    ours.backward(), theirs.backward()
    assert_same_gradients(model, eager)


@pytest.mark.parametrize("backend", ["flash_varlen", "torch_varlen", "xformers"])
def test_sharing_on_the_gpu_backends(backend, gpu, monkeypatch):
    calls = gpu()
    monkeypatch.setenv("HF_ATTN_BACKEND", backend)
    (model, eager), samples = patched_pair("mistral"), random_tree(3)
    with torch.autocast("cpu", torch.float16):
        logits = model(**SHARED(samples), return_logits=True).logits[0]
    assert calls
    assert_same(logits.float(), logits_alone(eager, samples), 2e-2)


@pytest.mark.parametrize("stem", [2, 30])
def test_branches_longer_than_a_block(stem, monkeypatch):
    monkeypatch.setattr(sdpa_blocks, "BLOCK", 4)
    model, eager = patched_pair("llama")
    prompt, *answers = random_samples([stem, 9, 11, 5])
    samples = [torch.cat([prompt, answer]) for answer in answers]
    assert_equals_alone(
        model, model(**SHARED(samples), return_logits=True).logits[0], eager, samples
    )


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("options", [{}, {"unpad": False, "fused_loss": False}])
def test_a_shared_batch_suits_any_patch_options(options, training):
    (model, eager), samples = patched_pair("qwen3"), random_tree(5)
    loss = patch(model, **options).train(training)(**SHARED(samples)).loss
    assert_same(loss, eager(**labelled(samples)).loss)


@pytest.mark.parametrize("attention", ["hf_attn", "sdpa", "eager"])
@pytest.mark.parametrize("family", ["llama", "qwen3_moe", "gpt2", "opt", "qwen3_next"])
def test_any_other_model_refuses_a_shared_batch(family, attention):
    model = random_model(tiny_config(family), attention)
    with pytest.raises(ValueError, match=r"Call hf_attn\.patch"):
        model(**SHARED(random_tree(0)))


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("training", [True, False])
def test_the_patch_shares_the_rows_of_a_padded_batch(side, training):
    (model, eager), samples = patched_pair("qwen2"), random_tree(3)
    batch = pad(samples, side)
    with hf_attn.observe(patch(model, share_prefixes=True).train(training)) as forwards:
        logits = model(**batch, use_cache=False).logits
    assert forwards[0].num_real_tokens == distinct(samples)
    assert_equals_alone(model, logits[batch["attention_mask"].bool()], eager, samples)


def test_a_cache_from_shared_rows_can_be_continued():
    model, eager = patched_pair("llama")
    ids = torch.tensor([[5, 6, 7, 8, 9], [5, 6, 7, 3, 4]])
    output = patch(model, share_prefixes=True).eval()(ids[:, :4])
    name = "cache" if "cache" in output else "past_key_values"
    assert_same(model(ids[:, 4:], **{name: output[name]}).logits, eager(ids).logits[:, 4:])


@pytest.mark.filterwarnings("error::UserWarning:hf_attn")
@pytest.mark.parametrize("noise", ["attention_dropout", "lora_dropout", "router_jitter_noise"])
def test_under_dropout_each_sample_keeps_the_distribution_of_its_loss(noise):
    settings = {"initializer_range": 0.1} | ({} if noise == "lora_dropout" else {noise: 0.5})
    model = patched_pair("mixtral" if "router" in noise else "llama", **settings)[0]
    if noise == "lora_dropout":
        lora = LoraConfig(target_modules="all-linear", lora_dropout=0.5, init_lora_weights=False)
        model = get_peft_model(model, lora).train()
    samples, draws = [[5, 6, 7, 8], [5, 6, 7, 9, 3], [5, 6, 7, 8]], 60
    with torch.no_grad():
        shared, alone = (
            torch.stack([sequence_logprobs(model, collate(samples)) for _ in range(draws)])
            for collate in (SHARED, PackingCollator())
        )
    assert torch.equal(shared[:, 0], shared[:, 2]) and not torch.equal(alone[:, 0], alone[:, 2])
    assert ((shared.mean(0) - alone.mean(0)).abs() < 4 * alone.std(0) * (2 / draws) ** 0.5).all()
    assert ((shared.std(0) / alone.std(0)).log().abs() < 0.5).all()


def test_sharing_is_off_with_a_message_where_it_would_change_the_result():
    model, samples = (
        patched_pair("gemma3_text", use_bidirectional_attention=True)[0],
        random_tree(3),
    )
    with pytest.warns(UserWarning, match="prefixes are not shared"):
        loss = model(**SHARED(samples)).loss
    assert_same(loss, model(**PackingCollator()(samples)).loss)


@pytest.mark.parametrize("way", ["shared", "packed", "rounded", "padded", "flag", "unknown"])
@pytest.mark.parametrize("frozen_head", [True, False])
def test_sequence_logprobs_equal_each_sample_alone(way, frozen_head, monkeypatch):
    monkeypatch.setattr(chunked, "CHUNK_BYTES", 5 * 4 * 128)
    model, eager = model_pair("doge" if way == "unknown" else "llama")
    for each in (model, eager):
        each.lm_head.requires_grad_(not frozen_head)
    samples = random_tree(3)
    collate = {
        "shared": SHARED,
        "rounded": PackingCollator(pad_to_multiple_of=64),
        "padded": lambda samples: labelled(samples, "left"),
    }.get(way, PackingCollator())
    ours = sequence_logprobs(
        model if way in ("flag", "unknown") else patch(model), collate(samples)
    )
    theirs, weights = logprobs_alone(eager, samples), torch.randn(len(samples))
    assert_same(ours, theirs)
    (ours @ weights).backward(), (theirs @ weights).backward()
    assert_same_gradients(model, eager)


@pytest.mark.parametrize("collate", [SHARED, PackingCollator()])
def test_samples_without_a_target_keep_their_place(collate):
    model, eager = patched_pair("gemma2")
    sample = torch.tensor([5, 6, 7])
    found = sequence_logprobs(model, collate([[], [5], sample, []]))
    assert found.tolist() == pytest.approx([0, 0, logprobs_alone(eager, [sample]).item(), 0], 1e-5)


def test_sharing_keeps_less_for_backward_than_it_saves():
    model = patched_pair("llama", max_position_embeddings=512)[0]
    prompt, *answers = random_samples([200, *[4] * 8])
    samples = [
        {"input_ids": torch.cat([prompt, x]), "labels": F.pad(x, (200, 0), value=-100)}
        for x in answers
    ]

    def saved(batch):
        sizes = {}

        def note(tensor):
            sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            model(**batch)
        return sum(sizes.values())

    assert saved(SHARED(samples)) < saved(PackingCollator()(samples)) / 3


def test_what_cannot_be_shared_is_refused():
    with pytest.raises(ValueError, match="pad_to_multiple_of"):
        PackingCollator(share_prefixes=True, pad_to_multiple_of=8)
    model, batch = patched_pair("llama")[0], SHARED(random_tree(3))
    with pytest.raises(ValueError, match="as the collator made them"):
        model(**batch | {"input_ids": batch["input_ids"][:, 1:]})
    with pytest.raises(ValueError, match="needs a patched model"):
        sequence_logprobs(model_pair("llama")[1], PackingCollator()(random_tree(3)))
