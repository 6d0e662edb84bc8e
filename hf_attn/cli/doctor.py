"""`hf-attn doctor`: which backends work here, why the others do not, and whether they are right."""

import argparse
import json
import os
import platform
from importlib import metadata
from typing import TypedDict

import torch

from hf_attn import __version__
from hf_attn.attention.backends import common
from hf_attn.attention.backends.common import Call, Kernel
from hf_attn.attention.selection import BACKENDS
from hf_attn.checks.conformance import CASES, TOLERANCES, only_kernel, run_case

PACKAGES = (
    "torch",
    "transformers",
    "accelerate",
    "peft",
    "flash-attn",
    "flash-attn-3",
    "flash-attn-4",
    "xformers",
    "kernels",
    "triton",
)


class DoctorReport(TypedDict):
    """What `--json` prints."""

    versions: dict[str, str | None]
    devices: list[str]
    tested_on: str
    HF_ATTN_BACKEND: str | None
    kernels: list[dict[str, str]]


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="hf-attn doctor", description=__doc__)
    parser.add_argument("--json", action="store_true", help="print JSON, for a bug report")
    as_json = parser.parse_args(argv).json
    device = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    versions = {name: _version(name) for name in PACKAGES}
    report: DoctorReport = {
        "versions": {"hf-attn": __version__, "python": platform.python_version(), **versions},
        "devices": _devices(),
        "tested_on": str(device),
        "HF_ATTN_BACKEND": os.environ.get("HF_ATTN_BACKEND"),
        "kernels": [
            {"backend": backend, "kernel": kernel.name, **_examine(backend, kernel, device)}
            for backend, kernels in list(BACKENDS.items())
            for kernel in kernels
        ],
    }
    print(json.dumps(report, indent=2) if as_json else _as_text(report))
    return int(any(kernel["status"] == "WRONG" for kernel in report["kernels"]))


def _examine(backend: str, kernel: Kernel, device: torch.device) -> dict[str, str]:
    def why_not(dtype: torch.dtype, *, softcap: bool) -> str | None:
        return kernel.unsupported(
            Call(
                device=device,
                capability=common.capability(device),
                dtype=dtype,
                head_dim=64,
                v_head_dim=64,
                packed=False,
                softcap=softcap,
            )
        )

    # A kernel may serve only the calls that have a softcap.
    reasons = {x: why_not(x, softcap=True) and why_not(x, softcap=False) for x in TOLERANCES}
    dtypes = [dtype for dtype, reason in reasons.items() if reason is None]
    if not dtypes:
        problems = dict.fromkeys(filter(None, (kernel.import_problem(), reasons[torch.float16])))
        return {"status": "not usable", "detail": "; ".join(problems)}
    passed = 0
    with only_kernel(backend, kernel):
        for dtype in dtypes:
            for name, case in CASES.items():
                try:
                    error = run_case(case, backend, device, dtype)
                except Exception as failure:  # A kernel that crashes is a finding too.
                    return _wrong(name, dtype, f"{type(failure).__name__}: {failure}")
                if error is not None and error > TOLERANCES[dtype]:
                    return _wrong(name, dtype, f"off by {error:.1e}")
                passed += error is not None
    names = ", ".join(str(dtype).removeprefix("torch.") for dtype in dtypes)
    return {"status": "usable", "detail": f"{passed} cases match float64, in {names}"}


def _wrong(case: str, dtype: torch.dtype, problem: str) -> dict[str, str]:
    fix = "Set HF_ATTN_BACKEND to another backend, and report this with --json."
    return {"status": "WRONG", "detail": f"{case}, {dtype}: {problem}. {fix}"}


def _version(package: str) -> str | None:
    return next((found.version for found in metadata.distributions(name=package)), None)


def _devices() -> list[str]:
    devices = [f"cpu: {platform.machine()}, {torch.get_num_threads()} threads"]
    for index in range(torch.cuda.device_count()):
        gpu = torch.cuda.get_device_properties(index)
        memory = gpu.total_memory / 2**30
        devices.append(
            f"cuda:{index}: {gpu.name}, capability {gpu.major}.{gpu.minor}, {memory:.0f} GiB"
        )
    return devices


def _as_text(report: DoctorReport) -> str:
    lines = [
        ", ".join(f"{name} {version}" for name, version in report["versions"].items() if version)
    ]
    lines += report["devices"]
    if report["HF_ATTN_BACKEND"]:
        lines.append(f"HF_ATTN_BACKEND={report['HF_ATTN_BACKEND']} overrides the order below")
    lines.append(f"\nOn {report['tested_on']}, each call takes the first kernel that can run it:")
    lines += [
        "{backend:13} {kernel:29} {status}: {detail}".format(**row) for row in report["kernels"]
    ]
    return "\n".join(lines)
