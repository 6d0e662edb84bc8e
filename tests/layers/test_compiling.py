"""Compiling layer by layer, with backends that run on a CPU without a compiler."""

import pytest
import torch
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.testing import CompileCounter
from torch._dynamo.utils import counters
from torch._functorch.compilers import nop

from hf_attn import PackingCollator, patch
from hf_attn.training.compile import LayerCompiler
from tests.helpers import assert_same, assert_same_gradients, labelled, random_samples
from tests.layers.common import loaded, saved, with_lora
from tests.short_runs import assert_same_weights, weights


@pytest.fixture(autouse=True)
def nothing_compiled():
    torch.compiler.reset()
    counters.clear()


@pytest.mark.parametrize(("share", "checkpointed"), [(False, True), (True, False)])
def test_one_graph_serves_every_layer_and_every_pack(share, checkpointed, tmp_path):
    saved(tmp_path, num_hidden_layers=3, max_position_embeddings=512)
    model, stock = (with_lora(loaded(tmp_path), target_modules=["q_proj"]) for _ in range(2))
    patch(model).enable_input_require_grads()
    if checkpointed:
        model.gradient_checkpointing_enable()
    width, (prefix,) = model.config.hidden_size, random_samples([5], seed=1)
    with LayerCompiler("eager").applied_to(model):
        for lengths in ([width - 13, 3], [9, 4, 6], [150, 2, 70, 33]):
            samples = [torch.cat([prefix, ids]) for ids in random_samples(lengths)]
            ours = model(**PackingCollator(share_prefixes=share)(samples), use_cache=False).loss
            theirs = stock(**labelled(samples)).loss
            assert_same(ours, theirs)
            (ours + theirs).backward()
    assert_same_gradients(model, stock)
    assert counters["stats"]["unique_graphs"] == 1 and not counters["graph_break"]
    assert all(module._compiled_call_impl is None for module in model.modules())


@pytest.mark.parametrize("failing", [None, "forward", "backward"])
def test_training_is_the_same_and_goes_on_if_the_compiler_fails(
    failing, train, tmp_path, monkeypatch, recwarn
):
    def fail(*_):
        raise RuntimeError("no compiler here")

    def trained(**settings):
        model = with_lora(loaded(folder), target_modules=["v_proj"])
        settings |= {"max_steps": 3, "gradient_checkpointing": True}
        return weights(train(model=model, **settings).model)

    folder = saved(tmp_path / "model", num_hidden_layers=1, max_position_embeddings=256)
    in_backward = aot_autograd(fw_compiler=nop, bw_compiler=fail)
    backend = {None: CompileCounter(), "forward": fail, "backward": in_backward}[failing]
    monkeypatch.setattr(torch._dynamo, "lookup_backend", lambda _: backend)
    assert_same_weights(trained(torch_compile=True), trained())
    told = [str(x.message) for x in recwarn if "compiling failed" in str(x.message)]
    if failing:
        assert len(told) == 1 and "no compiler here" in told[0]
    else:
        assert backend.frame_count == 1 and not told
