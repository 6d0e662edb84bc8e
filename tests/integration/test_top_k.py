"""Top-k sparse attention: each query chooses among the keys of its own sample."""

import random

import pytest
import torch
from transformers import masking_utils

from hf_attn import PackedTrainer, PackingCollator, UnsupportedError, observe, patch
from hf_attn.checks.tiny import random_model
from hf_attn.integration import indexers
from hf_attn.models.parts import auto_class
from tests.helpers import (
    assert_equals_alone,
    assert_same,
    labelled,
    pack,
    pad,
    random_samples,
    tensor_sizes,
    tiny_config,
)
from tests.parallel.steps import (
    assert_same_gradient,
    forward_sizes,
    gradient,
    one_step,
    with_labels,
)
from tests.parallel.trees import deep_tree, distinct_tokens
from tests.short_runs import arguments, mean_loss

FAMILIES = ["deepseek_v32", "glm_moe_dsa", "mistral_large4"]
SAMPLES = random_samples([21, 1, 8, 13])  # k is 8
pytestmark = pytest.mark.skipif(
    not hasattr(masking_utils, "create_compression_mask"),
    reason="this transformers gives its indexers a dense mask and no keywords",
)


@pytest.fixture(autouse=True)
def several_blocks(monkeypatch):
    monkeypatch.setattr(indexers, "BLOCK", 6)


@pytest.fixture
def loaded(tmp_path):
    def load(family, attention):
        config = tiny_config(family)
        random_model(config, "eager").save_pretrained(tmp_path / family)
        model = auto_class(config).from_pretrained(tmp_path / family, attn_implementation=attention)
        return model.train()

    return load


def numbered(samples, padding):
    batch = pack([*samples, torch.zeros(padding, dtype=torch.long)], "position_ids")
    numbers = [n for n, ids in enumerate(samples, 1) for _ in ids] + [0] * padding
    return {**batch, "attention_mask": torch.tensor([numbers])}


def left_padded(samples):
    batch = pad(samples, "left")
    return {**batch, "position_ids": (batch["attention_mask"].cumsum(1) - 1).clamp(min=0)}


FORMS = {
    "collator": lambda samples: pack(samples, "position_ids", "seq_info"),
    "positions, cache on": lambda samples: {**pack(samples, "position_ids"), "use_cache": True},
    "numbered": lambda samples: numbered(samples, 0),
    "numbered and padded": lambda samples: numbered(samples, 4),
    "left padding": lambda samples: {**left_padded(samples), "use_cache": False},
}


@pytest.mark.filterwarnings("error::UserWarning:hf_attn")
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("way", ["flag", "patch"])
def test_every_form_of_batch_equals_each_sample_alone(family, way, loaded):
    model = loaded(family, "hf_attn") if way == "flag" else patch(loaded(family, "sdpa")).train()
    eager = loaded(family, "eager")
    for form in FORMS.values():
        batch = form(SAMPLES)
        assert_equals_alone(model, model(**batch).logits[batch["input_ids"] > 0], eager, SAMPLES)


@pytest.mark.parametrize("seed", range(4))
def test_random_packs_with_checkpointing(seed, loaded):
    rng, family = random.Random(seed), FAMILIES[seed % 3]
    model, eager = patch(loaded(family, "sdpa")), loaded(family, "eager")
    model.gradient_checkpointing_enable({"use_reentrant": seed == 1})
    samples = random_samples([rng.randint(1, 8 if seed == 3 else 30) for _ in range(5)], seed)
    assert_equals_alone(model, model(**FORMS["collator"](samples)).logits[0], eager, samples)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("family", "forwards"), [*((name, 1) for name in FAMILIES), ("deepseek_v4", 3), ("hy_v4", 3)]
)
def test_the_trainer_packs_or_runs_each_sample_alone(family, forwards, loaded, tmp_path):
    model, eager = loaded(family, "eager"), loaded(family, "eager")
    rows = [{"input_ids": x.tolist(), "labels": x.tolist()} for x in random_samples([21, 5, 13])]
    settings = {"optim": "sgd", "learning_rate": 1.0, "weight_decay": 0.0, "max_grad_norm": 0.0}
    args = arguments(tmp_path, max_steps=1, max_tokens=64, share_prefixes=True, **settings)
    with observe(patch(model)) as seen:
        PackedTrainer(model, args, None, rows).train()
    assert len(seen) == forwards
    mean_loss(eager, rows).backward()
    pairs = [
        x for x in zip(model.parameters(), eager.parameters(), strict=True) if x[1].grad is not None
    ]
    moved = torch.cat([(theirs - ours).flatten() for ours, theirs in pairs])
    assert_same(moved, torch.cat([theirs.grad.flatten() for _, theirs in pairs]), 1e-3)


@pytest.mark.filterwarnings("ignore:This attention mask")
def test_generation_and_a_padded_loss_equal_eagers(loaded):
    model, eager = (
        patch(loaded("deepseek_v32", "sdpa")).eval(),
        loaded("deepseek_v32", "eager").eval(),
    )
    ours, theirs = (m.generate(**pad(SAMPLES, "left"), max_new_tokens=4) for m in (model, eager))
    assert torch.equal(ours, theirs)
    assert_same(model(**labelled(SAMPLES)).loss, eager(**labelled(SAMPLES)).loss)


def test_no_tensor_grows_faster_than_the_pack(loaded):
    def largest(count):
        with tensor_sizes() as sizes:
            model(**PackingCollator()(random_samples([12] * count))).loss.backward()
        return max(sizes)

    model = patch(loaded("deepseek_v32", "sdpa"))
    assert largest(60) <= 2.1 * largest(30) < 720**2


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_an_undeclared_indexer_packs_only_by_cu_seq_lens(loaded):
    model, eager, batch = (
        loaded("hy_v4", "hf_attn"),
        loaded("hy_v4", "eager"),
        FORMS["collator"](SAMPLES),
    )
    with pytest.raises(UnsupportedError, match="chooses what to attend to"):
        model(**batch)
    ends = batch.pop("seq_info").cu_seqlens_q
    logits = model(**batch, cu_seq_lens_q=ends, cu_seq_lens_k=ends, use_cache=False).logits[0]
    assert_equals_alone(model, logits, eager, SAMPLES)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_pack_past_the_hooks_is_refused(loaded):
    with pytest.raises(UnsupportedError, match="not the backbone's `forward`"):
        loaded("deepseek_v32", "hf_attn").model.forward(**FORMS["collator"](SAMPLES))


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("max_tokens", [999, 11, 3])
def test_a_tree_of_any_size_equals_each_sample_alone(family, max_tokens, loaded):
    samples, model, eager = (
        deep_tree(max_tokens, 8),
        loaded(family, "eager"),
        loaded(family, "eager"),
    )
    rows, sizes = with_labels(samples, 0), forward_sizes(model.get_decoder())
    ours = one_step(model, rows, {"share_prefixes": True, "max_tokens": max_tokens})[1]
    assert_same_gradient(ours, gradient(eager, mean_loss(eager, rows)))
    assert sum(tokens for tokens, grad in sizes if grad) == distinct_tokens(samples)
