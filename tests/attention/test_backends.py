"""Every kernel's real Python layer, on stand-in CUDA kernels; and how one is chosen."""

import inspect
import json
import random
import sys
from unittest import mock

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.backends.debugging import boxed_nop
from torch._dynamo.testing import CompileCounterWithBackend
from torch.nn.attention import flex_attention

from hf_attn import (
    AttentionConfig,
    AttentionContext,
    SeqInfo,
    run_attention,
    select_attention_backend,
)
from hf_attn.attention import selection
from hf_attn.attention.attention_config import BACKEND_NAMES
from hf_attn.attention.backends import common, flash, flex, torch_varlen
from hf_attn.checks.conformance import CASES, TOLERANCES, Case, only_kernel, run_case
from hf_attn.cli.main import main
from tests import stand_ins
from tests.helpers import (
    assert_equals_alone,
    assert_same,
    logits_alone,
    model_pair,
    pack,
    pad,
    random_samples,
)

CPU = torch.device("cpu")
KERNELS = {
    f"{backend}: {kernel.name}": (backend, kernel)
    for backend, kernels in selection.BACKENDS.items()
    for kernel in kernels
    if "Hub" not in kernel.name  # See test_hub_kernels.py.
}
PACK = AttentionContext(seq_info=SeqInfo.from_lengths([3, 5]))
SINKS = AttentionContext(seq_info=PACK.seq_info, sinks=torch.zeros(4))
SAMPLES = random_samples([7, 1, 12])


def qkv(dtype=torch.float16, dim=64, v_dim=None, grad=True):
    shapes = (1, 4, 8, dim), (1, 2, 8, dim), (1, 2, 8, v_dim or dim)
    return [torch.randn(shape, dtype=dtype, requires_grad=grad) for shape in shapes]


def kernel_used(calls, inputs, context=PACK, **settings):
    calls.clear()
    run_attention(*inputs, config=AttentionConfig(**settings), context=context)
    return calls[0][0] if calls else "sdpa"


def may_decline(label, name, case):
    """What each kernel is documented not to run. Declining anything else fails the suite."""
    config, cutlass = case.config, "efficient" in label or "cutlass" in label
    flash_attn = "flash-attn" in label
    return "sdpa" not in label and any(
        [
            "dense" in label and (not name.startswith("plain") or config.chunk_size),
            config.softcap and not (flash_attn or "flex" in label),
            "flex" in label and not config.softcap,
            name == "more queries, bidirectional window",
            config.sliding_window and not config.causal and (cutlass or "xformers" in label),
            config.sliding_window
            and (case.kv_lengths or case.parents)
            and case.backward
            and cutlass,
        ]
    )


@pytest.mark.parametrize("label", KERNELS)
def test_conformance(label, gpu):
    calls, (backend, kernel) = gpu(), KERNELS[label]
    dtypes = [torch.float16]
    if backend == "sdpa" or "efficient" in label or "cutlass" in label:
        dtypes.append(torch.float32)
    if backend != "xformers":  # which itself refuses bf16 on a CPU
        dtypes.append(torch.bfloat16)
    with only_kernel(backend, kernel):
        for dtype in dtypes:
            # A stand-in computes in fp32 whatever it gets, so the further dtypes take fewer cases.
            step = 1 if dtype == dtypes[0] or backend == "sdpa" else 5
            for name, case in list(CASES.items())[::step]:
                calls.clear()
                error = run_case(case, backend, CPU, dtype)
                if error is None:
                    assert may_decline(label, name, case), name
                else:
                    assert error < TOLERANCES[dtype], (name, dtype)
                    merged = case.parents or (backend == "flex" and case.sinks)
                    assert bool(calls) == (backend != "sdpa") and (merged or len(calls) < 2), name


def test_the_suite_catches_the_efficient_ops_own_backward(gpu, monkeypatch):
    def own_autograd(q, k, v, bounds, config):
        op = torch.ops.aten._efficient_attention_forward
        return op(q, k, v, None, *bounds, 0.0, 2, True, window_size=config.sliding_window)[0]

    gpu()
    monkeypatch.setattr(torch_varlen._Efficient, "apply", own_autograd)
    assert run_case(CASES["packed, window"], "torch_varlen", CPU, torch.float32) > 0.1


@pytest.mark.parametrize(
    "label", ["torch_varlen: torch memory-efficient", "xformers: xformers cutlass"]
)
@pytest.mark.parametrize("seed", range(4))
def test_the_memory_efficient_kernel_pads_no_pack_to_its_longest_sample(
    seed, label, gpu, monkeypatch
):
    gpu((7, 5))
    rng, padded, stock = random.Random(seed), [], stand_ins.efficient_arguments

    def spy(q, k, v, cu_q, cu_k, max_q, max_k, *rest):
        padded.append((len(cu_q) - 1) * max(max_q, max_k))
        return stock(q, k, v, cu_q, cu_k, max_q, max_k, *rest)

    monkeypatch.setattr(stand_ins, "efficient_arguments", spy)
    monkeypatch.setattr(torch_varlen, "SMALL_CALL", 0)
    lengths = [rng.randint(1, 4) for _ in range(24)]
    lengths.insert(rng.randint(0, 24), 200)
    kv_lengths = [n + rng.randint(0, 3) * (seed % 2) for n in lengths]
    case = Case(lengths=tuple(lengths), kv_lengths=tuple(kv_lengths), sinks=seed > 1)
    backend, kernel = KERNELS[label]
    with only_kernel(backend, kernel):
        assert run_case(case, backend, CPU, torch.float32) < TOLERANCES[torch.float32]
    assert 2 < len(padded) < 10 and max(padded) <= 4 * sum(kv_lengths)


@pytest.mark.parametrize("label", [label for label in KERNELS if "flex" not in label])
@pytest.mark.parametrize("sinks", [None, torch.zeros(4)], ids=["plain", "sinks"])
def test_no_kernel_takes_its_gradients_for_constants_under_create_graph(label, sinks, gpu):
    gpu()
    (backend, kernel), (q, k, v) = KERNELS[label], qkv()
    config, context = AttentionConfig(backend=backend), AttentionContext(sinks=sinks)
    with only_kernel(backend, kernel):
        out = run_attention(q, k, v, config=config, context=context)
    # Ours is raised at once. torch's own kernels raise theirs in the second backward.
    with pytest.raises((ValueError, RuntimeError), match=r"no second derivatives|not implemented"):
        (grad,) = torch.autograd.grad(out.sum(), q, create_graph=True)
        (grad.square().sum() + q.sum()).backward()


def test_the_config_knows_every_backend():
    assert tuple(selection.BACKENDS) == BACKEND_NAMES


@pytest.mark.parametrize(
    ("capability", "tensors", "settings", "expected"),
    [
        ((9, 0), {}, {}, "flash-attn 3"),
        ((10, 0), {}, {}, "flash-attn 4"),
        ((10, 0), {"dim": 256}, {}, "flash-attn 2"),
        ((12, 0), {}, {}, "flash-attn 2"),
        ((8, 0), {"dim": 20}, {}, "flash-attn 2"),
        ((9, 0), {}, {"dropout": 0.1}, "flash-attn 2"),
        ((9, 0), {}, {"dropout": 0.1, "softcap": 5.0}, "sdpa"),
        ((8, 6), {"dim": 256}, {"dropout": 0.1}, "sdpa"),
        ((8, 0), {"dtype": torch.float32}, {}, "torch memory-efficient"),
        ((8, 0), {"dtype": torch.float32}, {"dropout": 0.1}, "sdpa"),
        ((8, 0), {"dtype": torch.float64}, {}, "sdpa"),
        ((8, 0), {"v_dim": 32}, {}, "flash-attn 2"),
        ((8, 0), {"v_dim": 32}, {"backend": "torch_varlen"}, "torch flash"),
        ((8, 0), {"dtype": torch.float32}, {"softcap": 5.0}, "flex attention"),
        ((8, 0), {"dim": 512}, {}, "torch memory-efficient"),
        ((7, 5), {}, {"sliding_window": 2}, "torch memory-efficient"),
        ((7, 0), {"dtype": torch.bfloat16}, {}, "sdpa"),
        ((10, 0), {"dim": 256}, {"dropout": 0.1}, "flash-attn 2"),
        ((12, 0), {"dim": 256}, {"dropout": 0.1}, "sdpa"),
        ((8, 6), {"dim": 256}, {"backend": "torch_varlen"}, "torch flash"),
        ((12, 0), {"dim": 232}, {"backend": "torch_varlen"}, "torch flash"),
        ((8, 9), {"dim": 224}, {"backend": "torch_varlen"}, "torch memory-efficient"),
        ((12, 1), {"dim": 200}, {"backend": "torch_varlen"}, "torch memory-efficient"),
        ((8, 6), {"dim": 224, "grad": False}, {"backend": "torch_varlen"}, "torch flash"),
        ((10, 0), {"dim": 224}, {"backend": "torch_varlen", "dropout": 0.1}, "torch flash"),
    ],
)
def test_the_best_kernel_that_can_run_a_call_gets_it(capability, tensors, settings, expected, gpu):
    assert kernel_used(gpu(capability), qkv(**tensors), **settings) == expected


def test_plain_batches_go_dense_and_padded_ones_are_unpadded(gpu):
    gpu()
    padded = AttentionContext(attention_mask=torch.tensor([[0, 0, 1, 1, 1, 1, 1, 1]]))
    masked = AttentionContext(attention_mask=torch.ones(1, 1, 8, 8, dtype=torch.bool))
    chosen = [select_attention_backend(*qkv(), context=c) for c in (None, padded, masked)]
    assert chosen == ["flash_dense", "flash_varlen", "sdpa"]


def test_dropout_and_determinism_reach_the_kernel(gpu, monkeypatch):
    gpu((8, 0))
    seen, backward = [], stand_ins.FlashAttn2Cuda.varlen_bwd
    monkeypatch.setattr(
        stand_ins.FlashAttn2Cuda, "varlen_bwd", lambda *a: seen.append(a) or backward(*a)
    )
    monkeypatch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: True)
    run_attention(*qkv(), config=AttentionConfig(dropout=0.25), context=PACK).sum().backward()
    assert (seen[0][14], seen[0][21]) == (0.25, True)


def test_an_early_flash_attn_4_trains_neither_sinks_nor_softcap(gpu, monkeypatch):
    calls = gpu((10, 0))
    assert kernel_used(calls, qkv(), SINKS) == "flash-attn 4"
    selection.choose.cache_clear()
    monkeypatch.setattr(sys.modules["flash_attn.cute"], "_flash_attn_bwd", lambda q, k, v: None)
    assert kernel_used(calls, qkv(grad=False), softcap=5.0) == "flash-attn 4"
    assert kernel_used(calls, qkv(), softcap=5.0) == "flash-attn 2"
    assert kernel_used(calls, qkv(), SINKS) == "flash-attn 2"


@pytest.mark.parametrize("keyword", ["causal", "window_size", "softcap"])
def test_sinks_pass_over_a_release_that_has_renamed_a_keyword(keyword, gpu, monkeypatch):
    calls, library = gpu(), sys.modules["flash_attn_interface"]
    signature = inspect.signature(library._flash_attn_backward)
    renamed = [
        x.replace(name="new") if x.name == keyword else x for x in signature.parameters.values()
    ]
    backward = mock.Mock(spec=["__call__"], __signature__=signature.replace(parameters=renamed))
    monkeypatch.setattr(library, "_flash_attn_backward", backward)
    assert kernel_used(calls, qkv()) == "flash-attn 3"
    assert kernel_used(calls, qkv(), SINKS) == "flash-attn 4"


def test_sinks_run_on_the_later_flash_attn_3_whose_keywords_differ(gpu, monkeypatch):
    gpu()
    library = sys.modules["flash_attn_interface"]
    earlier = library._flash_attn_backward

    def later(
        *tensors, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, dq, dk, dv,
        softmax_scale, is_causal=False, window_size_left=-1, window_size_right=-1, softcap=0.0,
        deterministic=False,
    ):  # fmt: skip
        bounds = cu_seqlens_q, cu_seqlens_k, None, None, max_seqlen_q, max_seqlen_k
        window = window_size_left, window_size_right
        return earlier(*tensors, *bounds, dq, dk, dv, softmax_scale, is_causal, window, softcap)

    monkeypatch.setattr(library, "_flash_attn_backward", later)
    assert run_case(CASES["sinks"], "auto", CPU, torch.float16) < TOLERANCES[torch.float16]
    assert [("flash-attn 3", torch.float16)] == stand_ins.CALLS


def test_without_flash_attn_sinks_and_softcap_take_one_kernel_call(broken_flash, gpu):
    calls = gpu()
    assert kernel_used(calls, qkv(), SINKS) == "torch flash" and len(calls) == 1
    assert kernel_used(calls, qkv(), softcap=5.0) == "flex attention" and len(calls) == 1
    assert kernel_used(calls, qkv(), SINKS, dropout=0.1) == "sdpa"


@pytest.mark.parametrize("seed", range(20))
def test_flex_lists_every_block_that_its_rule_touches(seed):
    rng = random.Random(seed)
    lengths = [rng.randint(1, 300) for _ in range(rng.randint(1, 5))]
    seq_info = SeqInfo.from_lengths(lengths, [n + rng.choice([0, 0, 200]) for n in lengths])
    config = AttentionConfig(causal=seed % 2 == 0, sliding_window=rng.choice([None, 3, 150]))
    mask = flex._block_mask(seq_info, config, CPU)
    queries, keys = (torch.arange(length) for length in mask.seq_lengths)
    rule = mask.mask_mod(0, 0, queries[:, None], keys)
    touched = rule.view(-1, flex.BLOCK, len(keys) // flex.BLOCK, flex.BLOCK).any(dim=(1, 3))
    assert torch.equal(listed(mask.kv_num_blocks, mask.kv_indices, touched.shape), touched)
    assert torch.equal(listed(mask.q_num_blocks, mask.q_indices, touched.T.shape), touched.T)


def listed(counts, columns, shape):
    table = torch.zeros(shape, dtype=torch.bool)
    for row, count in enumerate(counts[0, 0]):
        table[row, columns[0, 0, row, :count]] = True
    return table


@pytest.fixture
def compile_flex(gpu, monkeypatch):
    """`compile_flex(backend)` has flex attention compiled for real, by that backend."""

    def use(backend):
        gpu()
        torch.compiler.reset()
        compiled = torch.compile(flex._kernel, fullgraph=True, dynamic=False, backend=backend)
        monkeypatch.setattr(flex, "_compiled", lambda: compiled)
        monkeypatch.setattr(flex, "_failures", [])
        monkeypatch.setattr(flex_attention, "_FLEX_ATTENTION_DISABLE_COMPILE_DEBUG", False)

    return use


def test_flex_compiles_once_for_packs_of_a_similar_size(compile_flex):
    compile_flex(counter := CompileCounterWithBackend("aot_eager"))
    for lengths in ((150, 20), (7, 100, 140)):
        case = Case(lengths=lengths, config=AttentionConfig(softcap=1.5))
        assert run_case(case, "flex", CPU, torch.float32) < TOLERANCES[torch.float32]
    assert counter.frame_count == 1


def test_flex_runs_inside_compiled_code(compile_flex):
    def attend(q, k, v, backend):
        config = AttentionConfig(backend=backend, softcap=1.5)
        return run_attention(q, k, v, config=config, context=PACK)

    compile_flex("aot_eager")
    inputs, compiled = (
        qkv(torch.float32),
        torch.compile(attend, fullgraph=True, backend="aot_eager"),
    )
    # Flex attention's unfused form uses vmap, which fails inside an op while this check watches.
    with torch._functorch.config.patch(check_custom_op_aliasing=False):
        outputs = compiled(*inputs, "flex"), attend(*inputs, "sdpa")
        results = [(out, *torch.autograd.grad(out.square().sum(), inputs)) for out in outputs]
    for ours, theirs in zip(*results, strict=True):
        assert_same(ours, theirs)
    assert not flex._failures


@pytest.mark.parametrize("failing", ["fw_compiler", "bw_compiler"])
def test_softcap_moves_to_sdpa_with_a_warning_if_flex_fails_to_compile(failing, compile_flex):
    def fail(graph, inputs):
        raise OSError("no C compiler")

    compile_flex(
        aot_autograd(**{"fw_compiler": boxed_nop, "bw_compiler": boxed_nop, failing: fail})
    )
    with pytest.warns(UserWarning, match="(?s)runs on sdpa.*no C compiler") as caught:
        for name in ("packed, softcap and scale", "sinks and softcap"):
            assert run_case(CASES[name], "auto", CPU, torch.float32) < TOLERANCES[torch.float32]
    assert sum("runs on sdpa" in str(warning.message) for warning in caught) == 1


def test_the_cute_folder_of_flash_attn_2_is_not_taken_for_version_4(gpu, monkeypatch):
    calls = gpu((10, 0))
    monkeypatch.setattr(sys, "path", sys.path[:-1])
    assert kernel_used(calls, qkv()) == "flash-attn 2"


@pytest.mark.parametrize("backend", BACKEND_NAMES[:-1])
def test_a_named_backend_raises_with_its_name_and_the_reason(backend, monkeypatch):
    assert select_attention_backend(*qkv(), context=PACK) == "sdpa"
    message = f"(?s)the {backend} backend.*needs an NVIDIA GPU"
    with pytest.raises(ValueError, match=message):
        run_attention(*qkv(), config=AttentionConfig(backend=backend))
    monkeypatch.setenv("HF_ATTN_BACKEND", backend)
    with pytest.raises(ValueError, match=message):
        run_attention(*qkv())
    assert select_attention_backend(*qkv(), config=AttentionConfig(backend="sdpa")) == "sdpa"


def test_a_misspelt_backend_variable_is_refused(monkeypatch):
    monkeypatch.setenv("HF_ATTN_BACKEND", "flash")
    with pytest.raises(ValueError, match="HF_ATTN_BACKEND is 'flash'"):
        run_attention(*qkv())


@pytest.fixture(params=["ImportError", "OSError"])
def broken_flash(request, tmp_path, monkeypatch):
    (tmp_path / "broken_flash.py").write_text(f"raise {request.param}('undefined symbol: c10')")
    monkeypatch.syspath_prepend(tmp_path)
    for version in flash.SOURCES:
        monkeypatch.setitem(flash.SOURCES, version, ("broken_flash", "pip install it"))
    return f"{request.param}: undefined symbol: c10"


def test_auto_moves_past_a_broken_install_and_a_name_says_why(broken_flash, gpu):
    assert kernel_used(gpu(), qkv()) == "torch flash"
    with pytest.raises(ValueError, match=f"(?s)flash_varlen.*{broken_flash}"):
        run_attention(*qkv(), config=AttentionConfig(backend="flash_varlen"), context=PACK)


def test_xformers_without_a_kernel_for_the_gpu_says_so(gpu, monkeypatch):
    gpu()
    fmha = sys.modules["xformers.ops.fmha"]
    for ops in (fmha.flash, fmha.cutlass):
        monkeypatch.setattr(ops.FwOp, "OPERATOR", None)
    with pytest.raises(ValueError, match=r"(?s)xformers backend.*wasn't built"):
        run_attention(*qkv(), config=AttentionConfig(backend="xformers"))
    for name in BACKEND_NAMES[:3]:
        monkeypatch.setitem(selection.BACKENDS, name, ())
    assert select_attention_backend(*qkv(), context=PACK) == "sdpa"


def test_a_choice_is_made_once_for_all_packings(gpu):
    gpu()
    for lengths in ([3, 5], [1, 1, 6], [8]):
        run_attention(*qkv(), context=AttentionContext(seq_info=SeqInfo.from_lengths(lengths)))
    assert selection.choose.cache_info().misses == 1


def test_mixed_dtypes_under_autocast_reach_the_kernel_as_one(gpu):
    calls, (q, k, v) = gpu(), qkv(torch.float32)
    with torch.autocast("cpu", torch.bfloat16):
        out = run_attention(q, k, v.bfloat16(), context=PACK)
    assert calls == [("flash-attn 3", torch.bfloat16)]
    assert_same(out, run_attention(q, k, v, context=PACK), TOLERANCES[torch.bfloat16])


@pytest.mark.parametrize("backend", ["torch_varlen", "xformers"])
def test_a_model_is_exact_on_the_fp32_kernels(backend, gpu, monkeypatch):
    model, eager = model_pair("qwen2")
    calls = gpu((7, 5))
    monkeypatch.setenv("HF_ATTN_BACKEND", backend)
    for batch in (pack(SAMPLES, "position_ids", "seq_info"), pad(SAMPLES, "left")):
        assert_equals_alone(model, model(**batch).logits[batch["input_ids"] > 0], eager, SAMPLES)
    assert len(calls) == 4


def test_lora_under_autocast_runs_on_flash(gpu):
    model, eager = model_pair("qwen2")
    model, calls = get_peft_model(model, LoraConfig(target_modules="all-linear")), gpu((8, 0))
    with torch.autocast("cpu", torch.float16):
        logits = model(**pack(SAMPLES, "position_ids", "seq_info")).logits[0]
    assert calls == [("flash-attn 2", torch.float16)] * 2
    assert_same(logits, logits_alone(eager, SAMPLES), 1e-2)


def doctor(capsys):
    few = {name: CASES[name] for name in ("plain, window", "sinks and softcap")}
    with mock.patch.dict(CASES, few, clear=True):  # `test_conformance` runs them all.
        status = main(["doctor", "--json"])
    rows = json.loads(capsys.readouterr().out)["kernels"]
    return status, {f"{row['backend']}: {row['kernel']}": row for row in rows}


def test_doctor_reports_a_broken_install_even_without_a_gpu(broken_flash, capsys):
    common.load.cache_clear()
    status, rows = doctor(capsys)
    assert status == 0 and rows["sdpa: scaled_dot_product_attention"]["status"] == "usable"
    assert broken_flash in rows["flash_varlen: flash-attn 2"]["detail"]
    assert "reinstall: pip install it" in rows["flash_varlen: flash-attn 2"]["detail"]


def test_doctor_fails_when_a_kernel_is_wrong(gpu, capsys, monkeypatch):
    gpu((8, 0))
    monkeypatch.setattr(torch_varlen, "flash_window", lambda config: None)
    status, rows = doctor(capsys)
    assert status == 1
    assert [label for label, row in rows.items() if row["status"] == "WRONG"] == [
        "torch_varlen: torch flash"
    ]
    assert rows["flash_varlen: flash-attn 2"]["status"] == "usable"
