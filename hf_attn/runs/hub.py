"""A result as the Hub shows it: its model card, the plot of its loss, and `--push_to_hub`."""

import importlib.util
import json
import os
import re
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, ModelCardData
from huggingface_hub.errors import EntryNotFoundError, HfHubHTTPError, OfflineModeIsEnabled
from transformers import AutoModelForCausalLM, TrainerState

from hf_attn import __version__
from hf_attn.errors import as_input_error
from hf_attn.runs.adapters import ADAPTER_CONFIG
from hf_attn.runs.base_model import BaseModel
from hf_attn.runs.config import RunConfig
from hf_attn.runs.result import LOADED, MERGED, Result

CARD, PLOT = "README.md", "loss.png"
SIGNATURE = "plotted by hf-attn"  # in the plot's metadata
# The Hub's errors derive from that of its HTTP library, as those of a connection do.
REFUSALS: tuple[Any, ...] = (*HfHubHTTPError.__bases__, ValueError)


@dataclass(frozen=True, kw_only=True)
class Losses:
    """A run's loss on the same `samples`, such as "20 held-out samples", and the trainer's log."""

    samples: str
    before: float
    after: float
    state: TrainerState

    def __str__(self) -> str:
        return f"loss on {self.samples}: {self.before:.4f} before, {self.after:.4f} after"


def write_card(
    run: RunConfig, base: BaseModel, losses: Losses, embeddings: int, staging: Path
) -> None:
    """Leave out a card or a plot if the run's folder has one that the user wrote or edited.

    `embeddings` is how many the trained model has.
    """
    folder = Path(run.output_dir)
    ours = own_card_and_plot(folder)
    free = [name for name in (CARD, PLOT) if folder / name in ours or not (folder / name).exists()]
    text = _card(run, base, losses, embeddings)
    if PLOT in free and importlib.util.find_spec("matplotlib"):
        _plot(losses, staging / PLOT)
        text += f"\n![The loss at each step]({PLOT})\n"
    if CARD in free:
        (staging / CARD).write_bytes(text.encode() + _seal(text.encode()))


def own_card_and_plot(folder: Path) -> list[Path]:
    """The card and the plot, if they are ours and unedited."""
    card, plot = (x.read_bytes() if x.is_file() else b"" for x in (folder / CARD, folder / PLOT))
    is_ours = {CARD: _is_unedited(card), PLOT: SIGNATURE.encode() in plot}
    return [folder / name for name in is_ours if is_ours[name]]


def _is_unedited(card: bytes) -> bool:
    text = card[: -len(_seal(b""))]
    return card == text + _seal(text)


def _seal(text: bytes) -> bytes:
    note = "hf-attn replaces this card only as long as it is unedited"
    return f"\n<!-- {note}: {zlib.crc32(text):08x} -->\n".encode()


def _card(run: RunConfig, base: BaseModel, losses: Losses, embeddings: int) -> str:
    header = ModelCardData(
        base_model=None if os.path.exists(base.name) else base.name,  # The Hub refuses a path.
        library_name="peft" if run.lora_rank else "transformers",
        pipeline_tag="text-generation",
        tags=["hf-attn", run.objective],
    )
    sources = [x["path"] if isinstance(x, dict) else x for x in run.data or ()]
    kind = "An adapter" if run.lora_rank else "A model"
    # Names stand in an indented block, in which Markdown and HTML mean nothing.
    return f"""---
{header.to_yaml()}
---

# Model card

{kind} that hf-attn {__version__} trained for {losses.state.global_step:,} steps.

    base model: {_shown(base.name)}
    data: {", ".join(map(_shown, sources))}
    objective: {run.objective}
    {losses}

## Use

```python
{_loading_code(run, base, embeddings)}
```
"""


def _loading_code(run: RunConfig, base: BaseModel, embeddings: int) -> str:
    auto, own = base.auto_class.__name__, base.config.get_text_config().vocab_size
    imports = f"from transformers import {auto}, AutoTokenizer"
    trust = ", trust_remote_code=True" if base.trust_remote_code else ""
    # AutoPeftModelForCausalLM leaves a vision tower out, and gives every token an embedding.
    if not run.lora_rank:
        lines = [f"model = {auto}.from_pretrained(name{trust})"]
    elif base.auto_class is AutoModelForCausalLM and embeddings == max(own, len(base.tokenizer)):
        imports = "from peft import AutoPeftModelForCausalLM\n"
        imports += "from transformers import AutoTokenizer"
        lines = [f"model = AutoPeftModelForCausalLM.from_pretrained(name{trust})"]
    else:
        imports = f"from peft import PeftModel\n{imports}"
        revision = f', revision="{base.revision}"' if base.revision else ""
        lines = [f"model = {auto}.from_pretrained({_shown(base.name)}{revision}{trust})"]
        lines += [f"model.resize_token_embeddings({embeddings})"] if embeddings != own else []
        lines.append("model = PeftModel.from_pretrained(model, name)")
    lines.append(f"tokenizer = AutoTokenizer.from_pretrained(name{trust})")
    return "\n".join([imports, "", 'name = "."  # this folder, or its name on the Hub', *lines])


def _shown(name: str) -> str:
    """Quoted, and without the folders of the user's machine."""
    short = Path(name).name if os.path.isabs(name) or os.path.exists(name) else name
    return json.dumps(short, ensure_ascii=not short.isprintable())


def _plot(losses: Losses, file: Path) -> None:
    from matplotlib.figure import Figure

    logs = losses.state.log_history
    trained = {log["step"]: log["loss"] for log in logs if "loss" in log}
    measured = {0.0: losses.before}
    measured |= {log["step"]: log["eval_loss"] for log in logs if "eval_loss" in log}
    figure = Figure(figsize=(6.4, 3.6))
    axes = figure.add_axes((0.11, 0.14, 0.86, 0.82), xlabel="step", ylabel="loss")
    axes.plot(list(trained), list(trained.values()), ".-", label="training")
    axes.plot(list(measured), list(measured.values()), "o:", label=losses.samples)
    axes.legend()
    figure.savefig(file, metadata={"Software": SIGNATURE})


def create_repository(config: RunConfig) -> str:
    """Before training, so that a wrong name or token shows then. Returns its full name."""
    name = config.hub_model_id or Path(config.output_dir).absolute().name
    with as_input_error(f"cannot push to {name}", *REFUSALS):
        api = HfApi(token=config.hub_token)
        return api.create_repo(name, private=config.hub_private_repo, exist_ok=True).repo_id


def push(config: RunConfig, repository: str) -> None:
    """The result's own files, in one commit. A card that was edited on the Hub stays."""
    api, folder = HfApi(token=config.hub_token), Path(config.output_dir)
    uploads: dict[str, Path | bytes] = {
        name: folder / name
        for name in Result.read(folder).files
        if config.merge or not name.startswith(f"{MERGED}/")
    }
    if ADAPTER_CONFIG in uploads:
        settings = json.loads((folder / ADAPTER_CONFIG).read_bytes())
        if os.path.isabs(base := settings["base_model_name_or_path"]):
            settings["base_model_name_or_path"] = Path(base).name
        uploads[ADAPTER_CONFIG] = json.dumps(settings, indent=2).encode()
    with as_input_error(f"the result is in {folder}, but pushing it failed", *REFUSALS):
        if _has_own_card(api, repository, config.hub_revision):
            uploads.pop(CARD, None)
        operations: list[Any] = [CommitOperationAdd(*upload) for upload in uploads.items()]
        earlier = _earlier_result(api, repository, config)
        operations += [CommitOperationDelete(name) for name in earlier if name not in uploads]
        api.create_commit(
            repo_id=repository,
            operations=operations,
            commit_message="Upload the result of hf-attn train",
            revision=config.hub_revision,
        )


def _earlier_result(api: HfApi, repository: str, config: RunConfig) -> list[str]:
    """The repository's files that could be loaded in place of the new ones."""
    try:
        names = api.list_repo_files(repository, revision=config.hub_revision)
    except OfflineModeIsEnabled:  # The commit will say so.
        return []
    inner = f"{MERGED}/" if config.merge else ""
    superseded = re.compile(f"{LOADED}|pytorch_model.*")
    return [name for name in names if superseded.fullmatch(name.removeprefix(inner))]


def _has_own_card(api: HfApi, repository: str, revision: str | None) -> bool:
    try:
        file = api.hf_hub_download(repository, CARD, revision=revision)
    except EntryNotFoundError:
        return False
    return not _is_unedited(Path(file).read_bytes())
