"""A finished run's model card, and the plot of its loss."""

import importlib.util
import json
import os
import zlib
from pathlib import Path

from huggingface_hub import ModelCardData

from hf_attn import __version__
from hf_attn.runs import files
from hf_attn.runs.outcome import Outcome

NAME, PLOT = "README.md", "loss.png"
SIGNATURE = "plotted by hf-attn"  # in the plot's metadata
Log = dict[str, float]  # an entry of Trainer's `log_history`


def write(outcome: Outcome, history: list[Log]) -> None:
    """A card or a plot that the user has written or edited stays as it is."""
    folder, ours = outcome.folder, written_in(outcome.folder)
    free = [name for name in (NAME, PLOT) if folder / name in ours or not (folder / name).exists()]
    plots = PLOT in free and importlib.util.find_spec("matplotlib") is not None
    with files.staged(folder) as staging:
        if plots:
            _plot(outcome, history, staging / PLOT)
        if NAME in free:
            text = (_text(outcome) + f"\n![The loss at each step]({PLOT})\n" * plots).encode()
            (staging / NAME).write_bytes(text + _seal(text))


def written_in(folder: Path) -> list[Path]:
    """The card and the plot, if they are ours and unedited."""
    card, plot = (x.read_bytes() if x.is_file() else b"" for x in (folder / NAME, folder / PLOT))
    text = card[: -len(_seal(b""))]
    is_ours = {NAME: card == text + _seal(text), PLOT: SIGNATURE.encode() in plot}
    return [folder / name for name in is_ours if is_ours[name]]


def _seal(text: bytes) -> bytes:
    note = "hf-attn replaces this card only as long as it is unedited"
    return f"\n<!-- {note}: {zlib.crc32(text):08x} -->\n".encode()


def _text(outcome: Outcome) -> str:
    run = outcome.run
    header = ModelCardData(
        base_model=None if os.path.exists(run.model) else run.model,  # The Hub refuses a path.
        library_name="peft" if run.lora_rank else "transformers",
        pipeline_tag="text-generation",
        tags=["hf-attn", run.objective],
    )
    sources = [x["path"] if isinstance(x, dict) else x for x in run.data or ()]
    kind = "An adapter" if run.lora_rank else "A model"
    library, loader = ("peft", "AutoPeft") if run.lora_rank else ("transformers", "Auto")
    # Names stand in an indented block, in which Markdown and HTML mean nothing.
    return f"""---
{header.to_yaml()}
---

# Model card

{kind} that hf-attn {__version__} trained for {outcome.steps:,} steps. `settings.yaml` has the \
run's settings.

    base model: {_shown(run.model)}
    data: {", ".join(map(_shown, sources))}
    objective: {run.objective}
    {outcome.describe_losses()}

## Use

```python
from {library} import {loader}ModelForCausalLM
from transformers import AutoTokenizer

name = "."  # this folder, or its name on the Hub
model = {loader}ModelForCausalLM.from_pretrained(name)
tokenizer = AutoTokenizer.from_pretrained(name)
```
"""


def _shown(name: str) -> str:
    """Quoted, and without the folders of the user's machine."""
    short = Path(name).name if os.path.isabs(name) or os.path.exists(name) else name
    return json.dumps(short, ensure_ascii=not short.isprintable())


def _plot(outcome: Outcome, history: list[Log], file: Path) -> None:
    from matplotlib.figure import Figure

    trained = {log["step"]: log["loss"] for log in history if "loss" in log}
    measured = {} if outcome.loss_before is None else {0.0: outcome.loss_before}
    measured |= {log["step"]: log["eval_loss"] for log in history if "eval_loss" in log}
    label = "held-out samples" if outcome.is_held_out else f"{outcome.measured} training samples"
    figure = Figure(figsize=(6.4, 3.6))
    axes = figure.add_axes((0.11, 0.14, 0.86, 0.82), xlabel="step", ylabel="loss")
    axes.plot(list(trained), list(trained.values()), ".-", label="training")
    axes.plot(list(measured), list(measured.values()), "o:", label=label)
    axes.legend()
    figure.savefig(file, metadata={"Software": SIGNATURE})
