"""CPU stand-ins for the CUDA kernels, so that the real Python layers above them can run.

Each takes its kernel's own arguments and enforces its limits. Backward uses only what backward is
given, the output and the log-sum-exp too, so anything that gets lost on the way shows in the
gradients. `make test` puts the libraries in the environment's `side` folder.
"""

import importlib.util
import inspect
import sys
import warnings
from functools import cache, wraps
from importlib import import_module
from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch
from torch.nn.attention import flex_attention

from hf_attn.attention.backends import common, flex

SIDE = Path(sys.prefix) / "side"
HALF = (torch.float16, torch.bfloat16)
CALLS = []  # (kernel, dtype of q) for each forward


def samples(q, k, v, cu_q, cu_k, max_q, max_k, causal, left, right, scale, softcap=0.0):
    """Each sample's place among the queries, its scores [H, T, S] and its values.

    As in flash-attn: THD with cumulative lengths or else BTHD, and -1 for no limit.
    """
    assert q.dtype == k.dtype == v.dtype and q.stride(-1) == k.stride(-1) == v.stride(-1) == 1
    if cu_q is None:
        assert q.ndim == 4
        places = [(row, row) for row in range(len(q))]
    else:
        assert cu_q.dtype == cu_k.dtype == torch.int32 and (cu_q[-1], cu_k[-1]) == (len(q), len(k))
        assert cu_q.diff().max() <= max_q and cu_k.diff().max() <= max_k
        spans = zip(pairwise(cu_q.tolist()), pairwise(cu_k.tolist()), strict=True)
        places = [(slice(*rows), slice(*keys)) for rows, keys in spans]
    for rows, at in places:
        queries, group = q[rows].float(), q.shape[-2] // k.shape[-2]
        keys, values = (x[at].float().repeat_interleave(group, 1) for x in (k, v))
        assert len(queries) and len(keys), "kernels differ on empty segments"
        scores = torch.einsum("ihd,jhd->hij", queries, keys) * (scale or q.shape[-1] ** -0.5)
        scores = (scores / softcap).tanh() * softcap if softcap else scores
        ahead = torch.arange(len(keys)) - torch.arange(len(keys) - len(queries), len(keys))[:, None]
        if causal or right not in (None, -1):
            scores = scores.masked_fill(ahead > (0 if causal else right), -torch.inf)
        if left not in (None, -1):
            scores = scores.masked_fill(-ahead > left, -torch.inf)
        yield rows, scores, values


def attention(q, k, v, *arguments):
    """The output, and the log-sum-exp as flash-attn lays it out: [H, T] or [B, H, T]."""
    out, lse = q.new_empty(*q.shape[:-1], v.shape[-1]), torch.empty(q.shape[:-1])
    for rows, scores, values in samples(q, k, v, *arguments):
        out[rows] = torch.einsum("hij,jhd->ihd", scores.softmax(-1), values)
        lse[rows] = scores.logsumexp(-1).T
    return out, lse.mT.contiguous()


def gradients(grad, out, lse, q, k, v, *arguments):
    """As the real kernels do, it takes the weights from `lse`, and their mean effect from `out`."""
    assert grad.dtype == out.dtype == q.dtype and grad.shape == out.shape
    assert lse.dtype == torch.float32 and lse.is_contiguous() and lse.mT.shape == q.shape[:-1]
    grad, total = grad.detach().float(), 0
    mean = (grad * out.detach()).sum(-1)
    with torch.inference_mode(False), torch.enable_grad():
        leaves = [x.detach().requires_grad_() for x in (q, k, v)]
        for rows, scores, values in samples(*leaves, *arguments):
            weights = (scores - lse.detach().mT[rows].T[..., None]).exp()
            effects = torch.einsum("ihd,jhd->hij", grad[rows].clone(), values)
            total = total + (weights * (effects - mean[rows].T[..., None])).sum()
        return [x.contiguous() for x in torch.autograd.grad(total, leaves)]


def flash(name, q, k, v, *arguments):
    assert q.dtype in HALF and q.shape[-1] == v.shape[-1] <= 256 and q.shape[-1] % 8 == 0
    CALLS.append((name, q.dtype))
    out, lse = attention(q, k, v, *arguments)
    return torch.empty_like(q).copy_(out), lse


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
    rest = cu_q, cu_k, max_q, max_k, causal, left, right, options.get("scale")
    grads = gradients(grad, out, lse, q, k, v, *rest)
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
    arguments = efficient_arguments(q, k, v, cu_q, cu_k, max_q, max_k, mask_type, options)
    out, lse = attention(*arguments)
    rows = lse if cu_q is None else lse.split(cu_q.diff().tolist(), dim=1)
    padded = torch.full((len(rows), q.shape[2], -(-max_q // 32) * 32 * keep_lse), torch.inf)
    for target, row in zip(padded, rows, strict=True) if keep_lse else ():
        target[:, : row.shape[1]] = row
    state = torch.zeros((), dtype=torch.long), torch.zeros((), dtype=torch.long)
    return out.reshape(*q.shape[:-1], -1), padded, *state, max_q, max_k


def aten_efficient_backward(
    grad, q, k, v, bias, out, cu_q, cu_k, max_q, max_k, lse, *rest, **options
):
    assert lse.shape[-1] >= max_q and lse.shape[-1] % 32 == 0, "forward kept no log-sum-exp"
    arguments = efficient_arguments(q, k, v, cu_q, cu_k, max_q, max_k, rest[3], options)
    if cu_q is None:
        grads = gradients(grad, out, lse[..., : q.shape[1]].contiguous(), *arguments)
    else:
        rows = [row[:, :length] for row, length in zip(lse, cu_q.diff().tolist(), strict=True)]
        grads = gradients(grad[0], out[0], torch.cat(rows, dim=1), *arguments)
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
        return fill((dq, dk, dv), gradients(grad, out, lse, q, k, v, *rest))

    @staticmethod
    def varlen_bwd(grad, q, k, v, out, lse, dq, dk, dv, cu_q, cu_k, alibi, max_q, max_k, p, *more):
        scale, _, causal, left, right, softcap = more[:6]
        rest = cu_q, cu_k, max_q, max_k, causal, left, right, scale, softcap
        return fill((dq, dk, dv), gradients(grad, out, lse, q, k, v, *rest))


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
        return fill((dq, dk, dv), gradients(grad, out, lse, q, k, v, *rest))


def in_place_of(real, stand_in):
    """A function with the signature of `real`, which hands all its arguments over by name."""

    @wraps(real)
    def function(*args, **kwargs):
        bound = inspect.signature(real).bind(*args, **kwargs)
        bound.apply_defaults()
        return stand_in(SimpleNamespace(**bound.arguments))

    return function


def flash_4_arguments(a):
    assert a.learnable_sink is None
    bounds = a.cu_seqlens_q, a.cu_seqlens_k, a.max_seqlen_q, a.max_seqlen_k
    window = a.window_size_left, a.window_size_right
    assert -1 not in window, "this version spells no limit as None"
    return a.q, a.k, a.v, *bounds, a.causal, *window, a.softmax_scale, a.softcap


def flash_4(a):
    out, lse = flash("flash-attn 4", *flash_4_arguments(a))
    wanted = a.return_lse or any(x.requires_grad for x in (a.q, a.k, a.v))
    return out, lse if wanted else None, None, None, None


def flash_4_backward(a):
    grads = gradients(a.dout, a.out, a.lse, *flash_4_arguments(a))
    return grads if a.dq is None else fill((a.dq, a.dk, a.dv), grads)[:3]


def flex_kernel(function):
    """Flex attention's own unfused form, which ignores the lists of blocks."""

    def run(q, *arguments):
        CALLS.append(("flex attention", q.dtype))
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "flex_attention called without torch.compile")
            return function(q, *arguments)

    return run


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
    four._flash_attn_fwd = in_place_of(four._flash_attn_fwd, flash_4)
    four._flash_attn_bwd = in_place_of(four._flash_attn_bwd, flash_4_backward)
    modules = {"flash_attn_interface": three, "flash_attn.cute": four, four.__name__: four}
    return SimpleNamespace(registrations=aten, modules=modules)


def install(monkeypatch, capability):
    for name, module in libraries().modules.items():
        monkeypatch.setitem(sys.modules, name, module)
    monkeypatch.setattr(sys, "path", [*sys.path, str(SIDE / "kernels"), str(SIDE / "flash-attn-4")])
    monkeypatch.setenv("USE_HUB_KERNELS", "NO")  # No test may download a kernel.
    monkeypatch.setattr(common, "capability", lambda device: capability)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device=None: capability)
    monkeypatch.setattr(torch.backends.cuda, "is_flash_attention_available", lambda: True)
    monkeypatch.setattr(flex_attention, "_validate_device", lambda *_: None)
    monkeypatch.setattr(flex_attention, "_FLEX_ATTENTION_DISABLE_COMPILE_DEBUG", True)
    monkeypatch.setattr(flex, "has_triton", lambda: True)
    monkeypatch.setattr(flex, "_compiled", lambda: flex_kernel(flex._kernel))
    monkeypatch.setattr(flex, "FEWEST_BLOCKS", 1)
    CALLS.clear()
