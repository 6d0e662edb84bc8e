"""Prints modelled times of a layer, the loss and a step on an H100, from the pretend GPU's counts.

python -m tests.pretend_gpu tools.modelled [--only layers|loss|checkpointing] [--uncompiled]
"""

import argparse
import warnings
from collections.abc import Sequence
from itertools import product
from unittest import mock

from tests.pretend_gpu.device import GPU
from tests.pretend_gpu.inductor import planning_inductor
from tools import workloads
from tools.roofline import BYTES_PER_SECOND, HALF_FLOPS, Launch, modelled_seconds
from tools.workloads import GEMMA_1B, LLAMA_1B, LLAMA_8B, QWEN3_30B, Forward, ModelShape

LABEL = (
    "A MODEL, NOT A MEASUREMENT. Each kernel takes the longer of its bytes at "
    f"{BYTES_PER_SECOND / 1e12:g} TB/s and its\nproducts at {HALF_FLOPS / 1e12:g} TFLOP/s. "
    "Launches cost nothing. Compiled kernels are those that Inductor plans for CUDA."
)
LAYER_TOKENS, LOSS_TARGETS = 2048, 8192
LAYERS = 32  # of Llama-8B
HEADS = ((LLAMA_1B, False), (LLAMA_8B, True), (GEMMA_1B, True))  # and whether each is trained
Figures = dict[str, float]


def layer_figures(
    shape: ModelShape, *, dropout: float, compiled: bool, checkpointed: bool = False
) -> Figures:
    """What a third layer adds to two, forward and backward."""
    fewer, more = (
        _count(
            workloads.lora_layers(
                shape,
                n,
                LAYER_TOKENS,
                dropout=dropout,
                compiled=compiled,
                checkpointed=checkpointed,
            )
        )
        for n in (2, 3)
    )
    added = {name: more[name] - fewer[name] for name in more}
    units = LAYER_TOKENS * shape.width
    return {
        "ms": 1e3 * added["seconds"],
        "products, ms": 1e3 * added["product seconds"],
        "ratio": added["seconds"] / added["product seconds"],
        "launches": added["launches"],
        "other bytes": added["other bytes"] / units,
        "bytes kept": added["kept bytes"] / units,
    }


def loss_figures(shape: ModelShape, *, trained: bool, compiled: bool) -> Figures:
    """The floor is one product for the logits, and one for each gradient."""
    # A short last chunk gets a graph of its own, because a graph's bytes are counted for one size.
    with (
        mock.patch("hf_attn.loss.chunked.has_triton", return_value=True),
        mock.patch("torch._dynamo.maybe_mark_dynamic"),
        mock.patch("torch._dynamo.config.automatic_dynamic_shapes", False),
    ):
        counts = _count(
            workloads.head_loss(shape, LOSS_TARGETS, trained=trained, compiled=compiled)
        )
    floor = (2 + trained) * 2 * LOSS_TARGETS * shape.vocabulary * shape.width / HALF_FLOPS
    return {
        "ms": 1e3 * counts["seconds"],
        "floor, ms": 1e3 * floor,
        "ratio": counts["seconds"] / floor,
        "launches": counts["launches"],
    }


def checkpointing_figures(*, compiled: bool) -> Figures:
    """A step of Llama-8B as the sum of its layers and its loss, with every token a target."""
    # The compiler would ask for a CUDA generator to replay, which the pretend GPU lacks.
    with mock.patch("torch._functorch.config.graphsafe_rng_functionalization", False):
        plain, checkpointed = (
            layer_figures(LLAMA_8B, dropout=0.0, compiled=compiled, checkpointed=flag)["ms"]
            for flag in (False, True)
        )
    loss = loss_figures(LLAMA_8B, trained=False, compiled=compiled)["ms"]
    none, half, every = (
        count * checkpointed + (LAYERS - count) * plain + loss * LAYER_TOKENS / LOSS_TARGETS
        for count in (0, LAYERS // 2, LAYERS)
    )
    return {"none, ms": none, "half, ms": half, "all, ms": every, "all / half": every / half}


def _count(forward: Forward) -> Figures:
    workloads.backward_from(forward())  # Whatever happens only once is left out.
    with GPU.recording() as recording:
        output = forward()
        kept = recording.kept_bytes
        workloads.backward_from(output)
    launches: list[Launch] = recording.launches
    return {
        "seconds": modelled_seconds(launches),
        "product seconds": modelled_seconds(launch for launch in launches if launch.flops),
        "launches": len(launches),
        "other bytes": sum(launch.bytes_moved for launch in launches if not launch.flops),
        "kept bytes": kept,
    }


def _print_table(title: str, rows: dict[str, Figures]) -> None:
    columns = next(iter(rows.values()))
    print(f"\n{f'Modelled: {title}':60}", *(f"{column:>12}" for column in columns))
    for name, figures in rows.items():
        print(f"  {name:58}", *(f"{figure:12.4g}" for figure in figures.values()), flush=True)


def _print_layers(modes: dict[str, bool]) -> None:
    for shape in (LLAMA_8B, QWEN3_30B):
        rows = {
            f"{mode}, lora_dropout={dropout:g}": layer_figures(
                shape, dropout=dropout, compiled=compiled
            )
            for (mode, compiled), dropout in product(modes.items(), (0.0, 0.05))
        }
        _print_table(f"a {shape.name} layer, LoRA in bf16, {LAYER_TOKENS:,} tokens", rows)
    print("  Bytes are for each token and unit of width: moved outside products, and kept.")


def _print_losses(modes: dict[str, bool]) -> None:
    rows = {}
    for (mode, compiled), (shape, trained) in product(modes.items(), HEADS):
        name = f"{mode}, {shape.name}, {'trained' if trained else 'frozen'} head"
        rows[name] = loss_figures(shape, trained=trained, compiled=compiled)
    _print_table(f"the loss for {LOSS_TARGETS:,} targets", rows)


def _print_checkpointing(modes: dict[str, bool]) -> None:
    rows = {mode: checkpointing_figures(compiled=compiled) for mode, compiled in modes.items()}
    _print_table("a Llama-8B LoRA step, by its checkpointed layers", rows)


TABLES = {"layers": _print_layers, "loss": _print_losses, "checkpointing": _print_checkpointing}


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=TABLES)
    parser.add_argument(
        "--uncompiled", action="store_true", help="leave the slow, compiled rows out"
    )
    options = parser.parse_args(argv)
    if not GPU.installed:
        parser.error("this needs the pretend GPU: python -m tests.pretend_gpu tools.modelled")
    modes = {"uncompiled": False} if options.uncompiled else {"uncompiled": False, "compiled": True}
    print(LABEL)
    warnings.simplefilter("ignore", FutureWarning)
    warnings.filterwarnings("error", ".*uncompiled")  # or that would pass for a compiled figure
    with GPU.without_computing(), planning_inductor():
        for name in [options.only] if options.only else TABLES:
            TABLES[name](modes)


if __name__ == "__main__":
    main()
