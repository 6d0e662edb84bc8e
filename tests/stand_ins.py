"""CPU stand-ins for the CUDA kernels, so that the real Python layers above them can run.

Each takes its kernel's own arguments and enforces its limits. Backward uses only what backward is
given, so an option that gets lost on the way shows in the gradients. `make test` puts the
libraries in the environment's `side` folder.
"""

import importlib.util
import sys
from functools import cache
from importlib import import_module
from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch

from hf_attn.attention import call

SIDE = Path(sys.prefix) / "side"
HALF = (torch.float16, torch.bfloat16)
CALLS = []  # (kernel, dtype of q) for each forward


def attention(
    q, k, v, cu_q, cu_k, max_q, max_k, causal, left, right, scale, softcap=0.0, sink=None
):
    """As in flash-attn: THD with cumulative lengths or else BTHD, and -1 for no limit."""
    assert q.dtype == k.dtype == v.dtype and q.stride(-1) == k.stride(-1) == v.stride(-1) == 1
    if cu_q is None:
        assert q.ndim == 4
        samples = list(zip(q, k, v, strict=True))
    else:
        assert cu_q.dtype == cu_k.dtype == torch.int32 and (cu_q[-1], cu_k[-1]) == (len(q), len(k))
        assert cu_q.diff().max() <= max_q and cu_k.diff().max() <= max_k
        spans = zip(pairwise(cu_q.tolist()), pairwise(cu_k.tolist()), strict=True)
        samples = [(q[a:b], k[c:d], v[c:d]) for (a, b), (c, d) in spans]
    outputs = []
    for queries, keys, values in samples:
        assert len(queries) and len(keys), "kernels differ on empty segments"
        keys, values = (
            x.float().repeat_interleave(q.shape[-2] // k.shape[-2], 1) for x in (keys, values)
        )
        scores = torch.einsum("ihd,jhd->hij", queries.float(), keys) * (
            scale or q.shape[-1] ** -0.5
        )
        scores = (scores / softcap).tanh() * softcap if softcap else scores
        ahead = torch.arange(len(keys)) - torch.arange(len(keys) - len(queries), len(keys))[:, None]
        if causal or right not in (None, -1):
            scores = scores.masked_fill(ahead > (0 if causal else right), -torch.inf)
        if left not in (None, -1):
            scores = scores.masked_fill(-ahead > left, -torch.inf)
        total = scores.logsumexp(-1, keepdim=True)
        total = total if sink is None else total.logaddexp(sink.float()[:, None, None])
        outputs.append(torch.einsum("hij,jhd->ihd", (scores - total).exp(), values))
    return (torch.stack(outputs) if cu_q is None else torch.cat(outputs)).to(q.dtype)


def gradients(grad, q, k, v, *arguments, sink=None):
    with torch.inference_mode(False), torch.enable_grad():
        leaves = [x.detach().requires_grad_() for x in (q, k, v, sink) if x is not None]
        out = attention(*leaves[:3], *arguments, sink=None if sink is None else leaves[3])
        return [x.contiguous() for x in torch.autograd.grad(out, leaves, grad)]


def flash(name, q, k, v, *arguments, sink=None):
    assert q.dtype in HALF and q.shape[-1] == v.shape[-1] <= 256 and q.shape[-1] % 8 == 0
    CALLS.append((name, q.dtype))
    lse = torch.zeros(q.shape[:-1]).transpose(-1, -2).contiguous()
    return torch.empty_like(q).copy_(attention(q, k, v, *arguments, sink=sink)), lse


def fill(targets, grads):
    for target, grad in zip(targets, grads, strict=True):
        target.copy_(grad)
    return (*targets, torch.zeros(1))


def aten_flash(q, k, v, cu_q, cu_k, max_q, max_k, p, causal, debug, **options):
    left, right = options.get("window_size_left"), options.get("window_size_right")
    rest = cu_q, cu_k, max_q, max_k, causal, left, right, options.get("scale")
    state = torch.zeros(2, dtype=torch.uint64), torch.zeros((), dtype=torch.uint64)
    return *flash("torch flash", q, k, v, *rest), *state, q.new_zeros(0)


def aten_flash_backward(
    grad, q, k, v, out, lse, cu_q, cu_k, max_q, max_k, p, causal, *_, **options
):
    left, right = options.get("window_size_left"), options.get("window_size_right")
    grads = gradients(
        grad, q, k, v, cu_q, cu_k, max_q, max_k, causal, left, right, options.get("scale")
    )
    return fill([torch.empty_like(x) for x in (q, k, v)], grads)[:3]


def efficient_arguments(q, k, v, cu_q, cu_k, max_q, max_k, mask_type, options):
    assert q.ndim == 4 and q.shape[2] == k.shape[2], "no GQA"
    assert cu_q is None or len(q) == 1
    top_left = mask_type == 1
    assert not top_left or (q.shape[1] == k.shape[1] if cu_q is None else cu_q.equal(cu_k))
    window = options.get("window_size")
    assert not window or mask_type, "a window needs causality"
    tensors = (q, k, v) if cu_q is None else (q[0], k[0], v[0])
    left = window - 1 if window else -1
    return *tensors, cu_q, cu_k, max_q, max_k, mask_type > 0, left, -1, options.get("scale")


def aten_efficient(
    q, k, v, bias, cu_q, cu_k, max_q, max_k, p, mask_type, keep_lse=False, **options
):
    CALLS.append(("torch memory-efficient", q.dtype))
    out = attention(*efficient_arguments(q, k, v, cu_q, cu_k, max_q, max_k, mask_type, options))
    rows, width = len(q) if cu_q is None else len(cu_q) - 1, -(-max_q // 32) * 32 * keep_lse
    state = torch.zeros((), dtype=torch.long), torch.zeros((), dtype=torch.long)
    return (
        out.reshape(*q.shape[:-1], -1),
        torch.zeros(rows, q.shape[2], width),
        *state,
        max_q,
        max_k,
    )


def aten_efficient_backward(
    grad, q, k, v, bias, out, cu_q, cu_k, max_q, max_k, lse, *rest, **options
):
    assert lse.shape[-1] >= max_q, "forward kept no log-sum-exp"
    arguments = efficient_arguments(q, k, v, cu_q, cu_k, max_q, max_k, rest[3], options)
    grads = gradients(grad if cu_q is None else grad[0], *arguments)
    return *(g.view_as(x) for g, x in zip(grads, (q, k, v), strict=True)), None


class FlashAttn2Cuda:
    @staticmethod
    def fwd(q, k, v, out, alibi, p, scale, causal, left, right, softcap, *_):
        rest = None, None, None, None, causal, left, right, scale, softcap
        return *flash("flash-attn 2", q, k, v, *rest), q.new_zeros(0), torch.zeros(2).long()

    @staticmethod
    def varlen_fwd(
        q, k, v, out, cu_q, cu_k, used, pad, table, alibi, max_q, max_k, p, scale, *more
    ):
        _, causal, left, right, softcap = more[:5]
        rest = cu_q, cu_k, max_q, max_k, causal, left, right, scale, softcap
        return *flash("flash-attn 2", q, k, v, *rest), q.new_zeros(0), torch.zeros(2).long()

    @staticmethod
    def bwd(grad, q, k, v, out, lse, dq, dk, dv, alibi, p, scale, causal, left, right, softcap, *_):
        rest = None, None, None, None, causal, left, right, scale, softcap
        return fill((dq, dk, dv), gradients(grad, q, k, v, *rest))

    @staticmethod
    def varlen_bwd(grad, q, k, v, out, lse, dq, dk, dv, cu_q, cu_k, alibi, max_q, max_k, p, *more):
        scale, _, causal, left, right, softcap = more[:6]
        rest = cu_q, cu_k, max_q, max_k, causal, left, right, scale, softcap
        return fill((dq, dk, dv), gradients(grad, q, k, v, *rest))


class FlashAttn3Cuda:
    @staticmethod
    def fwd(q, k, v, *a):
        cu_q, cu_k, max_q, max_k, (scale, causal, left, right, _, softcap) = (
            *a[4:6],
            *a[9:11],
            a[20:26],
        )
        return flash(
            "flash-attn 3", q, k, v, cu_q, cu_k, max_q, max_k, causal, left, right, scale, softcap
        )

    @staticmethod
    def bwd(
        grad, q, k, v, out, lse, dq, dk, dv, cu_q, cu_k, _, __, max_q, max_k, scale, causal, *more
    ):
        rest = cu_q, cu_k, max_q, max_k, causal, more[0], more[1], scale, more[2]
        return fill((dq, dk, dv), gradients(grad, q, k, v, *rest))


def flash_4_arguments(scale, causal, softcap, options):
    bounds = map(options.get, ("cu_seqlens_q", "cu_seqlens_k", "max_seqlen_q", "max_seqlen_k"))
    return (
        *bounds,
        causal,
        options["window_size_left"],
        options["window_size_right"],
        scale,
        softcap,
    )


def flash_4(q, k, v, softmax_scale, causal, softcap, learnable_sink, **options):
    arguments = flash_4_arguments(softmax_scale, causal, softcap, options)
    return *flash("flash-attn 4", q, k, v, *arguments, sink=learnable_sink), None, None, None


def flash_4_backward(q, k, v, out, grad, lse, scale, causal, softcap, learnable_sink, **options):
    arguments = flash_4_arguments(scale, causal, softcap, options)
    return gradients(grad, q, k, v, *arguments, sink=learnable_sink)


def load_file(name, path, absent):
    """Import one file of a library, with the modules of its GPU compiler left out."""
    spec = importlib.util.spec_from_file_location(name, path)
    module = importlib.util.module_from_spec(spec)
    with mock.patch.dict(
        sys.modules, {name: module, **{other: mock.MagicMock() for other in absent}}
    ):
        spec.loader.exec_module(module)
    return module


@cache
def libraries():
    """Import each library once, and return their modules by name."""
    assert SIDE.is_dir(), "run the tests with `make test`, which installs the kernel libraries"
    aten = torch.library.Library("aten", "IMPL")
    aten.impl("_flash_attention_forward", aten_flash, "CPU")
    aten.impl("_flash_attention_backward", aten_flash_backward, "CPU")
    aten.impl("_efficient_attention_forward", aten_efficient, "CPU")
    aten.impl("_efficient_attention_backward", aten_efficient_backward, "CPU")

    sys.modules["flash_attn_2_cuda"] = FlashAttn2Cuda
    with mock.patch.object(sys, "path", [*sys.path, str(SIDE / "kernels")]):
        two, fmha = (
            import_module("flash_attn.flash_attn_interface"),
            import_module("xformers.ops.fmha"),
        )
    for op in [*vars(two).values(), *vars(fmha.flash).values()]:
        if isinstance(op, torch.library.CustomOpDef):
            op.register_kernel("cpu")(op._init_fn)
    for ops in (fmha.flash, fmha.cutlass):
        ops.FwOp.SUPPORTED_DEVICES.add("cpu")
        ops.BwOp.SUPPORTED_DEVICES.add("cpu")

    hopper = SIDE / "kernels/hopper/flash_attn_interface.py"
    three = load_file("flash_attn_interface", hopper, ["flash_attn_3", "flash_attn_3._C"])
    three.flash_attn_3_cuda = FlashAttn3Cuda

    cute = SIDE / "flash-attn-4/flash_attn/cute"
    compiler = ["cutlass", "cutlass.cute", "quack", "quack.compile_utils", "flash_attn.cute"]
    compiler += [f"flash_attn.cute.{file.stem}" for file in cute.glob("*.py")]
    four = load_file("flash_attn_4_interface", cute / "interface.py", compiler)
    four._flash_attn_fwd, four._flash_attn_bwd = flash_4, flash_4_backward
    modules = {"flash_attn_interface": three, "flash_attn.cute": four, four.__name__: four}
    return SimpleNamespace(registrations=aten, modules=modules)


def install(monkeypatch, capability):
    for name, module in libraries().modules.items():
        monkeypatch.setitem(sys.modules, name, module)
    monkeypatch.setattr(sys, "path", [*sys.path, str(SIDE / "kernels"), str(SIDE / "flash-attn-4")])
    monkeypatch.setattr(call, "capability", lambda device: capability)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device=None: capability)
    monkeypatch.setattr(torch.backends.cuda, "is_flash_attention_available", lambda: True)
    CALLS.clear()
