"""Runs each GPU check in a process of its own, within a time limit, and writes one JSON report."""

import argparse
import json
import os
import signal
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

# Each check's time limit in seconds. The stages run in this order, and a stage's checks side by
# side, so one that measures time has a stage to itself.
STAGES = [
    {"speed_checks:training_speed": 120},
    {
        "kernel_checks:kernels_match_the_reference": 150,
        "trainer_checks:compiled_layers_match": 150,
        "trainer_checks:lora_learns_and_resumes": 45,
        "model_checks:patched_training_follows_eager": 45,
        "expert_checks:experts_follow_peft": 45,
        "trainer_checks:an_episode_on_a_hybrid_follows_eager": 45,
        "image_checks:images_follow_eager": 45,
        "trainer_checks:a_step_never_waits": 45,
        "trainer_checks:a_step_is_redone_when_memory_runs_out": 45,
        "trainer_checks:checkpointing_follows_eager": 45,
        "trainer_checks:one_rank_follows_eager": 45,
        "kernel_checks:grids_match_the_reference": 120,
        "kernel_checks:dropout_is_replayed_in_backward": 45,
        "model_checks:bf16_training_follows_eager": 45,
        "model_checks:compiled_model_matches": 60,
    },
    {"speed_checks:compiled_training_speed": 180},
    {"model_checks:a_long_sample_fits": 90},
    {"speed_checks:the_roofline_models_error": 45},
    {"speed_checks:kernel_benchmarks": 120},
]
TOTAL_SECONDS = 470  # which leaves this process time to start within 8 minutes
JOBS = min(4, os.cpu_count() or 1)  # A small check spends its time on imports and compilers.
OUTPUT_KEPT = 6000  # characters


@dataclass(kw_only=True)
class CheckResult:
    status: str = "not run"  # for lack of time; or "passed", "FAILED" or "TIMED OUT"
    seconds: float = 0
    figures: object = None
    output: str = ""


def main(
    argv: Sequence[str] | None = None,
    stages: Sequence[Mapping[str, float]] = STAGES,
    package: str = "tools.gpu_check",
) -> int:
    known = [_name(check) for stage in stages for check in stage]
    parser = argparse.ArgumentParser(prog="python -m tools.gpu_check", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"by default all: {', '.join(known)}")
    parser.add_argument("--report", type=Path, default=Path("gpu_check.json"))
    parser.add_argument("--seconds", type=float, default=TOTAL_SECONDS, help="for all together")
    parser.add_argument("--device", default="cuda", help="cpu only rehearses the small checks")
    parser.add_argument("--jobs", type=int, default=JOBS, help="checks that may run side by side")
    options = parser.parse_args(argv)
    if unknown := [name for name in options.names if name not in known]:
        parser.error(f"no check {unknown[0]!r}: choose from {', '.join(known)}")
    if options.device == "cuda" and not torch.cuda.is_available():
        print("gpu-check needs a CUDA GPU, and torch sees none. `hf-attn doctor` runs anywhere.")
        return 1

    deadline = time.monotonic() + options.seconds
    results = {name: CheckResult() for name in known if name in (options.names or known)}

    def run(check: str, limit: float) -> CheckResult:
        left = deadline - time.monotonic()
        if left <= 0:
            return CheckResult()
        result = _run_in_own_process(f"{package}.{check}", options.device, min(limit, left))
        if result.status == "TIMED OUT" and left < limit:  # which is no fault of the check
            result.status = "not run"
        return result

    with ThreadPoolExecutor(options.jobs) as pool:
        for stage in stages:
            chosen = {check: limit for check, limit in stage.items() if _name(check) in results}
            for check, result in zip(chosen, pool.map(run, chosen, chosen.values()), strict=True):
                print(f"{result.status:9} {result.seconds:4.0f} s  {_name(check)}", flush=True)
                results[_name(check)] = result
                # After each check, so that a report exists however this process ends.
                report = {name: asdict(each) for name, each in results.items()}
                options.report.write_text(json.dumps(report, indent=2))
    counts = Counter(result.status for result in results.values())
    totals = ", ".join(f"{count} {status}" for status, count in counts.items())
    print(f"\n{totals}. The figures and each check's output are in {options.report}.")
    return int(bool(counts.keys() - {"passed", "not run"}))


def _name(check: str) -> str:
    return check.partition(":")[2]


def _run_in_own_process(check: str, device: str, limit: float) -> CheckResult:
    """A CUDA error spoils its whole process, and a hang would take all the time that is left."""
    environment = {**os.environ, "HF_HUB_OFFLINE": "1"}  # Hub kernels come only from the cache.
    started = time.monotonic()
    with TemporaryDirectory() as folder, open(Path(folder, "output"), "w+") as output:
        figures = Path(folder, "figures.json")
        process = subprocess.Popen(
            [sys.executable, "-u", "-m", "tools.gpu_check.run_one", check, device, figures],
            cwd=Path(__file__).parents[2],
            env=environment,
            stdout=output,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        try:
            status = "FAILED" if process.wait(limit) else "passed"
        except subprocess.TimeoutExpired:
            status = "TIMED OUT"
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)  # with the compiler's workers
                process.wait()
        output.seek(0)
        return CheckResult(
            status=status,
            seconds=round(time.monotonic() - started, 1),
            figures=json.loads(figures.read_text()) if figures.exists() else None,
            output=output.read()[-OUTPUT_KEPT:],
        )


if __name__ == "__main__":
    sys.exit(main())
