"""`hf-attn bench`: hf_attn beside the alternatives, on this machine."""

import argparse
import importlib.util
import json
import pkgutil
import platform
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path

import torch

from hf_attn.bench import BENCHMARKS, USUAL_BENCHMARKS
from hf_attn.bench.measure import Table, plot
from hf_attn.bench.setup import SHAPES, Setup
from hf_attn.errors import InputError, as_input_error


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="hf-attn bench", description=__doc__)
    add, usual = parser.add_argument, Setup()
    others = ", ".join(name for name in BENCHMARKS if name not in USUAL_BENCHMARKS)
    add("names", nargs="*", help=f"by default {', '.join(USUAL_BENCHMARKS)}; also {others}")
    add("--model", default=usual.model, help=f"a name, a folder, or random {', '.join(SHAPES)}")
    add("--data", help="samples as `train` reads them; without it they are generated")
    add("--group_column", help="draw whole groups of neighbouring rows, and keep each in a step")
    add("--device", choices=("cpu", "cuda"), default="cuda" if torch.cuda.is_available() else "cpu")
    add("--samples", type=int, default=usual.samples, help="how many to train on in each round")
    add("--batch_size", type=int, default=usual.batch_size, help="samples in an optimizer step")
    add("--max_length", type=int, default=usual.max_length, help="leave longer samples out")
    add("--max_tokens", type=int, help="fill the forwards of all that pack to this size")
    add("--rounds", type=int, default=usual.rounds, help="timed rounds; quick work gets more")
    add("--scale", type=float, default=usual.scale, help="multiplies the generated sizes")
    add("--no_memory", dest="memory", action="store_false", help="skip the runs for peak memory")
    add("--json", action="store_true", help="print JSON instead of tables")
    add("--plot", type=Path, metavar="FILE", help="also draw the lead, as .svg, .png or .pdf")
    values = vars(parser.parse_args(argv))
    names, as_json, chart = (values.pop(key) for key in ("names", "json", "plot"))
    if unknown := [name for name in names if name not in BENCHMARKS]:
        raise InputError(f"no benchmark {unknown[0]!r}: choose from {', '.join(BENCHMARKS)}")
    for name, value in values.items():
        if type(value) in (int, float) and not value > 0:
            raise InputError(f"--{name} must be positive, got {value}")
    if values["device"] == "cuda" and not torch.cuda.is_available():
        raise InputError("torch sees no CUDA GPU: use --device cpu")
    if chart and importlib.util.find_spec("matplotlib") is None:
        raise InputError("--plot needs matplotlib: pip install 'hf-attn[plot]'")

    setup = Setup(**values)
    setup.device = torch.device(values["device"])
    if setup.model != usual.model:  # The usual one can do without its files.
        with as_input_error(f"cannot load the model {setup.model}", OSError, ValueError):
            setup.config  # noqa: B018 (reading it loads it)
    machine = _machine(setup)
    with redirect_stdout(sys.stderr if as_json else sys.stdout):
        print(f"{setup.model}: {machine}")
        tables, failures = _run(names or USUAL_BENCHMARKS, setup)
    if as_json:
        report = {"machine": machine, "settings": values, "tables": list(map(asdict, tables))}
        print(json.dumps(report, indent=2))
    if chart and (tables or not failures):
        method = f"Median and range of {setup.rounds} rounds, side by side."
        plot(tables, f"{method} {machine}.", chart)
    if failures:
        raise failures[0]
    return 0


def _run(names: Sequence[str], setup: Setup) -> tuple[list[Table], list[Exception]]:
    """Print each table as soon as it is measured."""
    tables, failures = [], []
    for name in names:
        try:
            for table in pkgutil.resolve_name(f"hf_attn.bench.{BENCHMARKS[name]}")(setup):
                print(f"\n{table}", flush=True)
                tables.append(table)
        except Exception as error:  # It is raised again once the others' results are written.
            print(f"\n{name} failed: {error!r}", flush=True)
            failures.append(error)
    return tables, failures


def _machine(setup: Setup) -> str:
    facts = torch.cpu.get_capabilities() if hasattr(torch.cpu, "get_capabilities") else {}
    name = f"{facts.get('cpu_name', platform.machine())}, {torch.backends.cpu.get_cpu_capability()}"
    cpu = f"{torch.get_num_threads()} threads of a CPU ({name})"
    device = torch.cuda.get_device_name() if setup.device.type == "cuda" else cpu
    libraries = [x for x in ("torch", "transformers", "trl") if importlib.util.find_spec(x)]
    versions = ", ".join(f"{library} {version(library)}" for library in libraries)
    return f"{str(setup.dtype).removeprefix('torch.')} on {device}, {versions}"
