"""The last layer runs only at the targets, unless someone could tell."""

from types import MethodType

import pytest
import torch
import torch.nn.functional as F

from hf_attn import PackingCollator, patch, sequence_logprobs, unpatch
from hf_attn.patches import lean_layers
from hf_attn.training.compile import LayerCompiler
from tests.helpers import assert_same, assert_same_gradients, labelled, patched_pair, random_samples
from tests.layers.common import loaded, saved, with_lora

PREFIX, *ENDS = random_samples([7, 5, 9, 2])
SAMPLES = [torch.cat([PREFIX, end]) for end in ENDS]
PROMPT = 6  # So one target lies in the prefix, and its token is read once for each sample.
TOKENS, TARGETS = 37, 19


def batch(layout="padded"):
    if layout in ("packed", "tree"):
        labels = [F.pad(ids[PROMPT:], (PROMPT, 0), value=-100) for ids in SAMPLES]
        rows = [{"input_ids": x, "labels": y} for x, y in zip(SAMPLES, labels, strict=True)]
        return {**PackingCollator(share_prefixes=layout == "tree")(rows), "use_cache": False}
    inputs = labelled(SAMPLES)
    inputs["labels"][:, :PROMPT] = -100
    return {**inputs, "use_cache": False}


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return saved(tmp_path_factory.mktemp("llama"))


@pytest.fixture
def tokens_in_mlps(monkeypatch):
    """The token count of each call of a gated MLP. A hook would have the last layer run whole."""
    counts, swiglu = [], lean_layers.swiglu

    def counting(gate, up):
        counts.append(gate.shape[:-1].numel())
        return swiglu(gate, up)

    monkeypatch.setattr(lean_layers, "swiglu", counting)
    return counts


def assert_exact(model, stock, layout="padded"):
    ours, theirs = (
        torch.manual_seed(0) and each(**batch(kind)).loss
        for each, kind in ((model, layout), (stock, "padded"))
    )
    assert_same(ours, theirs)
    (ours + theirs).backward()
    assert_same_gradients(model, stock)


@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize(
    ("layout", "options"),
    [
        ("padded", {}),
        ("padded", {"unpad": False}),
        ("padded", {"share_prefixes": True}),
        ("packed", {}),
        ("tree", {}),
    ],
)
def test_every_layout_is_exact(layout, options, lora, llama, tokens_in_mlps):
    model, stock = (with_lora(x) if lora else x for x in map(loaded, [llama] * 2))
    assert_exact(patch(model, **options), stock, layout)
    assert tokens_in_mlps[0] > tokens_in_mlps[1] == TARGETS + 1
    assert not any("hf_attn" in name for x in unpatch(model).modules() for name in vars(x))


@pytest.mark.parametrize(
    "family", ["qwen2", "qwen3", "mistral", "smollm3", "qwen2_5_vl", "qwen3_vl", "youtu"]
)
def test_other_families(family, tokens_in_mlps):
    assert_exact(*patched_pair(family))
    assert tokens_in_mlps[-1] == TARGETS + 1


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpointed_layer_is_computed_again_once(reentrant, llama, tokens_in_mlps):
    model, stock = (with_lora(loaded(llama)) for _ in range(2))
    patch(model).gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_exact(model, stock)
    assert tokens_in_mlps == [TOKENS, TARGETS + 1, TARGETS + 1, TOKENS]


def test_beside_compiled_layers(llama, tokens_in_mlps):
    model, stock = (with_lora(loaded(llama), target_modules=["up_proj"]) for _ in range(2))
    torch.compiler.reset()
    with LayerCompiler("eager").applied_to(patch(model)):
        assert_exact(model, stock, "packed")
    assert tokens_in_mlps == [TARGETS + 1]  # A compiled layer runs the stock activation.


def test_log_probabilities_in_evaluation(llama, tokens_in_mlps):
    with torch.no_grad():
        ours = sequence_logprobs(patch(loaded(llama)).eval(), batch("tree"))
        assert_same(-ours.sum() / TARGETS, loaded(llama)(**batch()).loss)
    assert tokens_in_mlps[-1] == TARGETS + 1


def test_without_targets_every_weight_still_gets_its_gradient_of_zero(llama):
    model, inputs = patch(loaded(llama)), batch()
    model(**inputs | {"labels": torch.full_like(inputs["labels"], -100)}).loss.backward()
    assert not any(weight.grad.any() for weight in model.parameters())


def mixed(x):
    return x + x.cumsum(dim=1) / 10


CHANGES = {
    "hook": lambda part: part.register_forward_hook(lambda _, __, out: mixed(out)),
    "pre-hook": lambda part: part.register_forward_pre_hook(lambda _, args: mixed(args[0])),
    "forward": lambda part: vars(part).update(
        forward=MethodType(lambda own, *a, **k: mixed(type(own).forward(own, *a, **k)), part)
    ),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize(
    "part",
    [
        "layers.1",
        "layers.1.self_attn.o_proj",
        "layers.1.post_attention_layernorm",
        "layers.1.mlp",
        "layers.1.mlp.act_fn",
        "norm",
    ],
)
def test_a_change_that_mixes_tokens_gets_them_all(part, change, llama):
    model, stock = patch(loaded(llama), unpad=False), loaded(llama)
    model(**batch())  # which has put our forward on the last layer
    for each in (model, stock):
        CHANGES[change](each.model.get_submodule(part))
    assert_exact(model, stock)


def test_a_hook_on_attention_sees_every_token(llama, tokens_in_mlps):
    model, stock = patch(loaded(llama), unpad=False), loaded(llama)
    for each in (model, stock):
        attention = each.model.layers[1].self_attn
        attention.register_forward_hook(lambda _, __, out: (mixed(out[0]), None))
    assert_exact(model, stock)
    assert tokens_in_mlps[-1] == TARGETS + 1


def test_a_layer_that_runs_twice(llama):
    model, stock = loaded(llama), loaded(llama)
    for each in (model, stock):
        each.model.layers[0] = each.model.layers[1]
    assert_exact(patch(model), stock)


@pytest.mark.parametrize("settings", [{"lora_dropout": 0.3}, {"use_dora": True}])
def test_dropouts_masks_and_other_adapters_are_as_in_stock(settings, llama):
    model, stock = (with_lora(loaded(llama), **settings) for _ in range(2))
    assert_exact(patch(model, unpad=False), stock)


@pytest.mark.parametrize("asked", ["output_hidden_states", "return_logits"])
def test_what_the_caller_asks_for_is_whole(asked, llama):
    inputs = batch()
    ours = patch(loaded(llama))(**inputs, **{asked: True})
    theirs = loaded(llama)(**inputs, output_hidden_states=True)
    ours, theirs = (
        x.logits if asked == "return_logits" else x.hidden_states[-1] for x in (ours, theirs)
    )
    real = inputs["attention_mask"].bool()
    assert_same(ours[real], theirs[real])
