"""Models that scale by a token's position, or whose RoPE follows the length of the batch."""

import inspect
import random

import pytest
import torch
from transformers import masking_utils

from hf_attn import PackingCollator, UnsupportedError, patch
from tests.helpers import (
    assert_equals_alone,
    assert_same,
    logits_alone,
    model_pair,
    pack,
    pad,
    random_samples,
)

pytestmark = pytest.mark.filterwarnings("error::UserWarning:hf_attn")
LIMIT = 8
ROPES = {
    "dynamic": {"rope_type": "dynamic", "rope_theta": 100.0, "factor": 4.0},
    "longrope": {
        "rope_type": "longrope",
        "rope_theta": 100.0,
        "original_max_position_embeddings": LIMIT,
        "short_factor": [1.0] * 8,
        "long_factor": [4.0] * 8,
        "factor": 4.0,
    },
}
QUERY_SCALING = {
    "rope_type": "yarn",
    "rope_theta": 100.0,
    "factor": 2.0,
    "original_max_position_embeddings": 4,
    "llama_4_scaling_beta": 0.5,
}
SCALED = {
    "llama4_text": {"floor_scale": 4, "attn_scale": 0.5},
    "hunyuan_v1_dense": {},  # Its norms come after RoPE, which shows in their gradients.
    "ministral3": {"rope_parameters": QUERY_SCALING, "max_position_embeddings": 8},
}


def with_rope(rope):
    return model_pair("llama", rope_parameters=dict(ROPES[rope]), max_position_embeddings=LIMIT)


def padded_past_the_limit(samples):
    return {name: x[:-1] for name, x in pad([*samples, torch.ones(20, dtype=torch.long)]).items()}


FORMS = {
    "pack": lambda samples: pack(samples, "position_ids", "seq_info"),
    "left": lambda samples: pad(samples, "left"),
    "wide": padded_past_the_limit,
    "wide, with positions": lambda samples: {
        **padded_past_the_limit(samples),
        "position_ids": torch.arange(20)[None],
    },
    "filler": PackingCollator(pad_to_multiple_of=64),
    "tree": PackingCollator(share_prefixes=True),
}


@pytest.mark.parametrize("rope", ROPES)
@pytest.mark.parametrize("form", FORMS)
@torch.no_grad()
def test_a_batch_is_refused_just_if_its_samples_need_different_frequencies(rope, form):
    """One model runs them all, since dynamic RoPE remembers. The oracle is new for each sample."""
    model, rng = with_rope(rope)[0], random.Random(0)
    model = patch(model) if form in ("tree", "left") else model
    fixed = [[14], [9], [8], [6, 8], [4, 12], [12, 12], [10, 13]]
    for lengths in fixed + [[rng.randint(2, 12) for _ in range(2)] for _ in range(3)]:
        samples = random_samples(lengths)
        batch = {name: x for name, x in FORMS[form](samples).items() if name != "labels"}
        needed = {max(n, LIMIT) if rope == "dynamic" else n > LIMIT for n in lengths}
        if len(needed) > 1:
            with pytest.raises(UnsupportedError, match="a batch of its own"):
                model(**batch)
            continue
        logits = model(**batch).logits
        logits = logits[0, : sum(lengths)] if len(logits) == 1 and form != "left" else logits
        logits = logits if logits.ndim == 2 else logits[batch["attention_mask"].bool()]
        assert_same(logits, torch.cat([logits_alone(with_rope(rope)[1], [x]) for x in samples]))


def test_compiled_code_refuses_samples_that_need_different_frequencies():
    torch.compiler.reset()
    compiled = torch.compile(with_rope("longrope")[0], backend="eager")
    with pytest.raises(UnsupportedError, match="a batch of its own"):
        compiled(**FORMS["pack"](random_samples([4, 12])))


@pytest.mark.parametrize("family", SCALED)
@pytest.mark.parametrize("patched", [False, True])
def test_left_padding_does_not_move_the_scale_of_queries(family, patched):
    (model, eager), samples = model_pair(family, **SCALED[family]), random_samples([9, 14, 3])
    batch = pad(samples, "left")
    logits = (patch(model) if patched else model)(**batch).logits
    assert_equals_alone(model, logits[batch["input_ids"] > 0], eager, samples)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_llama_4_generates_from_left_padded_prompts_as_from_each_alone(cache):
    chunked = inspect.signature(masking_utils.create_chunked_causal_mask)
    if cache == "static" and "block_sequence_ids" not in chunked.parameters:
        pytest.skip("this transformers cannot generate with chunks and a static cache")
    (model, eager), prompts = model_pair("llama4_text", **SCALED["llama4_text"]), [2, 7]
    options = {"max_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True}
    options |= {"eos_token_id": None, "suppress_tokens": [0]}
    batch = pad(random_samples(prompts), "left")
    ours = torch.stack(model.generate(**batch, **options, cache_implementation=cache).logits, 1)
    alone = [eager.generate(ids[None], **options).logits for ids in random_samples(prompts)]
    assert_same(ours, torch.stack([torch.cat(steps) for steps in alone]))
