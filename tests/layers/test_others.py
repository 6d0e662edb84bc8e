"""What someone else has replaced or hooked still runs, whether before `patch` or after it."""

import copy
import functools
from types import MethodType

import pytest
import torch
import torch.nn.functional as F
from peft.tuners.lora import layer as peft_lora
from torch import nn
from transformers.activations import ACT2FN
from transformers.models.qwen3 import modeling_qwen3 as modeling

from hf_attn import patch, unpatch
from tests.helpers import assert_same, patched_pair, random_samples
from tests.layers.common import (
    BATCH,
    PROPORTIONS,
    assert_agree,
    kept_by_a_layer,
    loaded,
    saved,
    with_lora,
)

PARTS = [
    "input_layernorm",
    "self_attn",
    "self_attn.k_norm",
    "self_attn.v_proj",
    "mlp",
    "mlp.act_fn",
    "mlp.up_proj.base_layer",
    "mlp.down_proj",
    "mlp.down_proj.lora_A.default",
    "mlp.gate_proj.lora_dropout.default",
]
SHARED = {
    "apply_rotary_pos_emb": (modeling, "apply_rotary_pos_emb"),
    "rotate_half": (modeling, "rotate_half"),
    "norm": (modeling.Qwen3RMSNorm, "forward"),
    "attention": (modeling.Qwen3Attention, "forward"),
    "mlp": (modeling.Qwen3MLP, "forward"),
    "activation": (type(ACT2FN["silu"]), "forward"),
    "linear": (nn.Linear, "forward"),
    "F.linear": (F, "linear"),
    "lora": (peft_lora.Linear, "forward"),
    "dropout": (nn.Dropout, "forward"),
}
ORDERS = pytest.mark.parametrize("patch_first", [False, True], ids=["theirs first", "ours first"])


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    return saved(tmp_path_factory.mktemp("qwen"), "qwen3", **PROPORTIONS)


@pytest.fixture(scope="module")
def adapted(tmp_path_factory):
    folder = saved(tmp_path_factory.mktemp("small"), "qwen3")
    return with_lora(loaded(folder), lora_dropout=0.2)


def changed(result):
    return (result[0] * 0.7, *result[1:]) if isinstance(result, tuple) else result * 0.7


def changing(function):
    """A replacement that looks like the original, down to its name and module."""
    return functools.wraps(function)(lambda *args, **kwargs: changed(function(*args, **kwargs)))


def assert_honoured(adapted, change, patch_first):
    model, stock = (copy.deepcopy(adapted) for _ in range(2))
    if patch_first:
        patch(model)
    before = torch.manual_seed(0) and stock(**BATCH).loss
    change(model, stock)
    assert abs((torch.manual_seed(0) and stock(**BATCH).loss) - before) > 1e-4
    assert_agree(model if patch_first else patch(model), stock, backwards=1)
    assert_same(*(torch.manual_seed(0) and each(**BATCH).loss for each in (unpatch(model), stock)))


@ORDERS
@pytest.mark.parametrize("name", SHARED)
def test_a_replaced_function_or_class_forward(name, patch_first, adapted, monkeypatch):
    owner, attribute = SHARED[name]
    replacement = changing(getattr(owner, attribute))
    assert_honoured(
        adapted, lambda *_: monkeypatch.setattr(owner, attribute, replacement), patch_first
    )


@pytest.mark.parametrize(
    ("way", "patch_first"),
    [
        ("hook", True),
        ("wrapper", False),
        ("method", False),
        ("method", True),
        ("wrapping method", True),
        ("subclass", True),
    ],
)
@pytest.mark.parametrize("part", PARTS)
def test_a_change_to_one_module(part, way, patch_first, adapted):
    def change(*models):
        for model in models:
            module = model.get_submodule(f"base_model.model.model.layers.0.{part}")
            kind, inner = type(module), module.forward
            if way == "hook":
                module.register_forward_hook(lambda _, __, result: changed(result))
            elif way == "wrapper":
                module.forward = changing(inner)
            elif way == "method":
                module.forward = MethodType(changing(kind.forward), module)
            elif way == "wrapping method":
                wrapper = changing(inner)
                module.forward = MethodType(lambda _, *a, f=wrapper, **k: f(*a, **k), module)
            else:
                module.__class__ = type(kind.__name__, (kind,), {"forward": changing(kind.forward)})

    assert_honoured(adapted, change, patch_first)


@ORDERS
def test_hub_kernels_run_and_the_layer_stays_as_lean(patch_first, qwen):
    """Through the real `kernels` package, which puts them in again at each change of mode."""
    kernels = pytest.importorskip("kernels")
    calls = {}  # the tokens of each kernel's last call

    class Norm(nn.Module):
        def forward(self, hidden_states):
            calls["norm"] = hidden_states.shape[1]
            return F.rms_norm(hidden_states, self.weight.shape, self.weight, self.variance_epsilon)

    class Activation(nn.Module):
        def forward(self, input):
            calls["activation"] = input.shape[1]
            return F.silu(input)

    class Rotary(nn.Module):
        def forward(self, q, k, cos, sin, unsqueeze_dim=1):
            calls["rotary"] = q.shape[2]
            return [x * cos[:, None] + modeling.rotate_half(x) * sin[:, None] for x in (q, k)]

    class Repository:
        def __init__(self, layer):
            self.load = lambda: layer

    layers = {"RMSNorm": Norm, "SiLU": Activation, "rotary_pos_emb": Rotary}
    mapping = {name: {"cpu": Repository(layer)} for name, layer in layers.items()}
    model, stock = with_lora(loaded(qwen)), with_lora(loaded(qwen))
    alone = kept_by_a_layer(patch(with_lora(loaded(qwen, dtype=torch.bfloat16))))
    if patch_first:
        patch(model)
    with kernels.use_kernel_mapping(mapping, inherit_mapping=False):
        kernels.kernelize(model, mode=kernels.Mode.TRAINING, device="cpu")
    assert_agree(model if patch_first else patch(model), stock)
    assert calls.keys() == {"norm", "activation", "rotary"}
    model(**BATCH | {"labels": BATCH["labels"].where(torch.arange(7) > 4, -100)})
    assert calls["activation"] == 3 * 2 + 1  # The last layer still runs only at the targets.
    assert kept_by_a_layer(model.bfloat16()) <= alone


@pytest.mark.parametrize("patch_first", [False, True])
@pytest.mark.parametrize(
    "settings",
    [
        {"layer_replication": [(0, 2), (1, 2)]},
        {"modules_to_save": ["self_attn"], "target_modules": ["up_proj"]},
        {"modules_to_save": ["mlp", "input_layernorm"], "target_modules": ["q_proj"]},
    ],
    ids=["replicated layers", "saved attention", "saved mlp and norm"],
)
def test_layers_that_peft_copies(settings, patch_first, tmp_path):
    llama = saved(tmp_path)
    model = loaded(llama, use_cache=False)
    model = (
        with_lora(patch(model), **settings) if patch_first else patch(with_lora(model, **settings))
    )
    assert_agree(model, with_lora(loaded(llama, use_cache=False), **settings))


def test_torch_func_transforms_a_patched_model():
    ids = random_samples([9])[0][None]

    def gradient(model):
        def loss(weights):
            return torch.func.functional_call(model, weights, (ids,)).logits.square().mean()

        found = torch.func.grad(loss)({name: x.detach() for name, x in model.named_parameters()})
        return torch.cat([x.flatten() for x in found.values()])

    assert_same(*map(gradient, patched_pair("qwen3")))
