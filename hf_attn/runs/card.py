"""What a finished run reports: its outcome, its model card and the plot of its loss."""

import importlib.util
import json
import os
import zlib
from dataclasses import dataclass, field
from pathlib import Path

from huggingface_hub import ModelCardData
from transformers import AutoModelForCausalLM

from hf_attn import __version__
from hf_attn.runs.base_model import BaseModel
from hf_attn.runs.config import RunConfig

NAME, PLOT = "README.md", "loss.png"
SIGNATURE = "plotted by hf-attn"  # in the plot's metadata
Log = dict[str, float]  # an entry of Trainer's `log_history`


@dataclass(frozen=True, kw_only=True)
class Outcome:
    """Tokens, speed and memory are this launch's, without the steps before a resumption."""

    config: RunConfig
    steps: int
    best_step: int | None  # whose weights were kept, if not simply the last
    history: list[Log]
    measured: int  # the number of samples that the losses are measured on
    seen_in_training: int  # of those, if they are held out
    loss_before: float
    loss_after: float
    loss_by_source: dict[str, float]  # after training
    computed_tokens: int
    padded_tokens: int | None  # that shuffled batches of `batch_size` would have computed
    batch_size: int
    tokens_per_second: float | None
    peak_memory_gib: float | None
    # How far each thing that this process saved is from the trained model.
    differences: dict[str, float | None] = field(default_factory=dict)

    @property
    def is_held_out(self) -> bool:
        return bool(self.config.holdout or self.config.eval_data)

    def describe_losses(self) -> str:
        samples = f"{self.measured} {'held-out' if self.is_held_out else 'training'} samples"
        return f"loss on {samples}: {self.loss_before:.4f} before, {self.loss_after:.4f} after"


def write(outcome: Outcome, base: BaseModel, staging: Path) -> None:
    """Leave out a card or a plot if the run's folder has one that the user wrote or edited."""
    folder = Path(outcome.config.output_dir)
    ours = written_in(folder)
    free = [name for name in (NAME, PLOT) if folder / name in ours or not (folder / name).exists()]
    if plots := PLOT in free and importlib.util.find_spec("matplotlib") is not None:
        _plot(outcome, staging / PLOT)
    if NAME in free:
        text = (_text(outcome, base) + f"\n![The loss at each step]({PLOT})\n" * plots).encode()
        (staging / NAME).write_bytes(text + _seal(text))


def written_in(folder: Path) -> list[Path]:
    """The card and the plot, if they are ours and unedited."""
    card, plot = (x.read_bytes() if x.is_file() else b"" for x in (folder / NAME, folder / PLOT))
    is_ours = {NAME: is_unedited(card), PLOT: SIGNATURE.encode() in plot}
    return [folder / name for name in is_ours if is_ours[name]]


def is_unedited(card: bytes) -> bool:
    text = card[: -len(_seal(b""))]
    return card == text + _seal(text)


def _seal(text: bytes) -> bytes:
    note = "hf-attn replaces this card only as long as it is unedited"
    return f"\n<!-- {note}: {zlib.crc32(text):08x} -->\n".encode()


def _text(outcome: Outcome, base: BaseModel) -> str:
    run = outcome.config
    header = ModelCardData(
        base_model=None if os.path.exists(base.name) else base.name,  # The Hub refuses a path.
        library_name="peft" if run.lora_rank else "transformers",
        pipeline_tag="text-generation",
        tags=["hf-attn", run.objective],
    )
    sources = [x["path"] if isinstance(x, dict) else x for x in run.data or ()]
    kind = "An adapter" if run.lora_rank else "A model"
    auto = base.auto_class.__name__
    imports, loading = (
        f"from transformers import {auto}, AutoTokenizer",
        f"{auto}.from_pretrained(name)",
    )
    if run.lora_rank and base.auto_class is AutoModelForCausalLM:
        imports = (
            "from peft import AutoPeftModelForCausalLM\nfrom transformers import AutoTokenizer"
        )
        loading = "AutoPeftModelForCausalLM.from_pretrained(name)"
    elif run.lora_rank:  # AutoPeftModelForCausalLM would leave the vision tower out.
        imports = f"from peft import PeftModel\n{imports}"
        loading = f"PeftModel.from_pretrained({auto}.from_pretrained({_shown(base.name)}), name)"
    # Names stand in an indented block, in which Markdown and HTML mean nothing.
    return f"""---
{header.to_yaml()}
---

# Model card

{kind} that hf-attn {__version__} trained for {outcome.steps:,} steps.

    base model: {_shown(base.name)}
    data: {", ".join(map(_shown, sources))}
    objective: {run.objective}
    {outcome.describe_losses()}

## Use

```python
{imports}

name = "."  # this folder, or its name on the Hub
model = {loading}
tokenizer = AutoTokenizer.from_pretrained(name)
```
"""


def _shown(name: str) -> str:
    """Quoted, and without the folders of the user's machine."""
    short = Path(name).name if os.path.isabs(name) or os.path.exists(name) else name
    return json.dumps(short, ensure_ascii=not short.isprintable())


def _plot(outcome: Outcome, file: Path) -> None:
    from matplotlib.figure import Figure

    trained = {log["step"]: log["loss"] for log in outcome.history if "loss" in log}
    measured = {0.0: outcome.loss_before}
    measured |= {log["step"]: log["eval_loss"] for log in outcome.history if "eval_loss" in log}
    label = "held-out samples" if outcome.is_held_out else f"{outcome.measured} training samples"
    figure = Figure(figsize=(6.4, 3.6))
    axes = figure.add_axes((0.11, 0.14, 0.86, 0.82), xlabel="step", ylabel="loss")
    axes.plot(list(trained), list(trained.values()), ".-", label="training")
    axes.plot(list(measured), list(measured.values()), "o:", label=label)
    axes.legend()
    figure.savefig(file, metadata={"Software": SIGNATURE})
