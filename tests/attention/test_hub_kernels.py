"""The Hub's flash kernels, loaded by the real `kernels` package from builds that are made here.

Each build hands out the functions of the same version's stand-in. The Hub itself is offline.
"""

import json
import sys

import kernels
import pytest
import torch
from huggingface_hub import constants

from hf_attn import AttentionConfig, run_attention
from hf_attn.attention import selection
from hf_attn.attention.backends import flash
from hf_attn.bench.trainer_race import best_stock_flash
from hf_attn.checks.conformance import CASES, TOLERANCES, run_case
from tests.attention.test_backends import CPU, PACK, doctor, kernel_used, qkv

STAND_INS = {version: module for version, (module, _) in flash.SOURCES.items()}


def write_build(folder, version, variant="torch-cpu", code=None):
    build = folder / f"flash-attn{version}" / "build" / variant
    build.mkdir(parents=True)
    metadata = {
        "name": f"flash-attn{version}",
        "id": f"_flash_attn{version}_{folder.name}",
        "version": 1,
        "license": "Apache-2.0",
        "python-depends": [],
        "backend": {"type": "cpu"},
    }
    (build / "metadata.json").write_text(json.dumps(metadata))
    exports = f"from {STAND_INS[version]} import flash_attn_func, flash_attn_varlen_func"
    (build / "__init__.py").write_text(code or exports)
    return f"kernels-community/flash-attn{version}={build.parents[1]}"


@pytest.fixture
def hub(gpu, tmp_path, monkeypatch):
    """`hub(capability, versions)` is a GPU without flash-attn, whose Hub has those versions.

    It returns the kernel calls, and the repositories that were asked for.
    """
    asked, get_kernel = [], kernels.get_kernel

    def spy(repository, **options):
        asked.append(repository.removeprefix("kernels-community/"))
        return get_kernel(repository, **options)

    def use(capability, versions=(2, 3, 4), **changes):
        calls = gpu(capability)
        monkeypatch.delenv("USE_HUB_KERNELS")
        for version in flash.SOURCES:
            monkeypatch.setitem(flash.SOURCES, version, ("no_flash_attn", "pip install it"))
        if versions:
            builds = [write_build(tmp_path, version, **changes) for version in versions]
            monkeypatch.setenv("LOCAL_KERNELS", ":".join(builds))
        return calls, asked

    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setenv("KERNELS_CACHE", str(tmp_path / "empty cache"))
    monkeypatch.setattr(kernels, "get_kernel", spy)
    monkeypatch.setattr(flash, "_ruled_out", {})
    flash.load_from_hub.cache_clear()
    yield use
    flash.load_from_hub.cache_clear()


@pytest.mark.parametrize(("capability", "version"), [((8, 6), 2), ((9, 0), 3), ((10, 0), 4)])
def test_a_card_downloads_only_its_best_kernel_once_and_is_exact_on_it(capability, version, hub):
    calls, asked = hub(capability)
    for name in (
        "plain, causal",
        "packed, softcap and scale",
        "more keys, window",
        "tree",
        "sinks",
    ):
        assert run_case(CASES[name], "auto", CPU, torch.bfloat16) < TOLERANCES[torch.bfloat16], name
    assert {kernel for kernel, _ in calls} == {f"flash-attn {version}"}
    assert asked == [f"flash-attn{version}"]


def test_a_hub_kernel_runs_in_compiled_code(hub):
    calls, _ = hub((9, 0))
    torch.compiler.reset()
    compiled, inputs = torch.compile(run_attention, fullgraph=True, backend="aot_eager"), qkv()
    outputs = [attend(*inputs, context=PACK) for attend in (compiled, run_attention)]
    torch.testing.assert_close(*((out, *torch.autograd.grad(out.sum(), inputs)) for out in outputs))
    assert [kernel for kernel, _ in calls] == ["flash-attn 3"] * 2


@pytest.mark.parametrize(
    ("capability", "dtype"),
    [(None, torch.float16), ((7, 5), torch.float16), ((9, 0), torch.float32)],
)
def test_nothing_is_downloaded_for_a_call_that_no_flash_kernel_can_run(capability, dtype, hub):
    calls, asked = hub(capability)
    assert "flash" not in kernel_used(calls, qkv(dtype)) and not asked


def test_an_installed_flash_attn_3_needs_no_download_and_the_hubs_beats_an_installed_2(hub):
    calls, asked = hub((9, 0))
    flash.SOURCES[3] = (STAND_INS[3], "")  # The fixture puts it back.
    assert kernel_used(calls, qkv()) == "flash-attn 3" and not asked
    selection.choose.cache_clear()
    flash.SOURCES.update({2: (STAND_INS[2], ""), 3: flash.SOURCES[4]})
    assert kernel_used(calls, qkv()) == "flash-attn 3" and asked == ["flash-attn3"]


@pytest.mark.parametrize(
    ("build", "reason"),
    [
        ({"versions": ()}, "offline mode"),
        ({"variant": "torch20-cxx11-cu118-x86_64-linux"}, "Cannot find a build variant"),
        ({"code": "raise OSError('undefined symbol')"}, "OSError: undefined symbol"),
        ({"code": "def flash_attn_func(q, k, v, causal): ..."}, "no flash_attn_func that takes"),
    ],
)
def test_the_next_kernel_runs_if_the_hubs_cannot_be_had_and_doctor_says_why(
    build, reason, hub, capsys, monkeypatch
):
    calls, asked = hub((8, 0), **build)
    assert kernel_used(calls, qkv()) == "torch flash"
    for backend in list(selection.BACKENDS)[2:]:  # whose conformance suites take long
        monkeypatch.setitem(selection.BACKENDS, backend, ())
    status, rows = doctor(capsys)
    assert status == 0 and reason in rows["flash_varlen: flash-attn 2, Hub"]["detail"]
    assert asked == ["flash-attn2"]


def test_the_switch_of_transformers_and_a_missing_package_keep_the_hub_off(hub, monkeypatch):
    _, asked = hub((9, 0))
    config = AttentionConfig(backend="flash_varlen")
    monkeypatch.setenv("USE_HUB_KERNELS", "no")
    with pytest.raises(ValueError, match="3, Hub is switched off by USE_HUB_KERNELS=no"):
        run_attention(*qkv(), config=config)
    monkeypatch.setenv("USE_HUB_KERNELS", "1")
    monkeypatch.setitem(sys.modules, "kernels", None)
    with pytest.raises(ValueError, match="3, Hub needs the kernels package"):
        run_attention(*qkv(), config=config)
    assert not asked


@pytest.mark.parametrize(
    ("lost", "expected"),
    [((), "flash-attn 3"), ((3,), "flash-attn 4"), ((2, 3, 4), "torch flash")],
)
def test_all_ranks_pass_over_a_kernel_that_one_could_not_download(lost, expected, hub, monkeypatch):
    """Another rank answers alike, except that it cannot download the `lost` versions."""
    calls, _ = hub((9, 0))
    tried, why_unusable = [], flash.why_unusable

    def all_gather_object(received, own):
        is_lost = tried[-1].repository and tried[-1].version in lost
        received[:] = own, "timed out" if is_lost else own

    with monkeypatch.context() as ranks:
        ranks.setattr(torch.distributed, "is_initialized", lambda: True)
        ranks.setattr(torch.distributed, "get_world_size", lambda: 2)
        ranks.setattr(torch.distributed, "all_gather_object", all_gather_object)
        ranks.setattr(flash, "why_unusable", lambda *x: tried.append(x[0]) or why_unusable(*x))
        selection.agree_on_kernels(CPU)
    assert kernel_used(calls, qkv()) == expected
    # A later download might again fail on one rank only.
    assert kernel_used(calls, qkv(), dropout=0.1) == "torch flash"


def test_a_benchmarks_rival_gets_the_same_kernel(hub):
    hub((9, 0))
    assert best_stock_flash(CPU) == "kernels-community/flash-attn3"
    flash.SOURCES[3] = (STAND_INS[3], "")
    assert best_stock_flash(CPU) == "flash_attention_3"
