"""A run's folder: used by one run at a time, never overwritten unasked, and always resumable."""

import shlex
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from hf_attn.errors import InputError
from hf_attn.parallel.ranks import from_all
from hf_attn.runs import files, ownership, recipes
from hf_attn.runs.flags import FlagParser
from hf_attn.runs.ownership import SETTINGS
from hf_attn.runs.settings import Values
from hf_attn.training import checkpoints

RESUME = "--resume_from_checkpoint last"
# A checkpoint depends on these, so another value would be ignored or would not fit it.
FIXED = (
    "objective dpo_beta dpo_loss dpo_label_smoothing dpo_sft_weight lora_rank lora_alpha "
    "lora_target_modules lora_modules_to_save lora_config add_tokens load_in_4bit optim "
    "learning_rate weight_decay adam_beta1 adam_beta2 adam_epsilon"
).split()


class RunFolder(TrainerCallback):
    """Checks the folder first, and changes it only once training begins."""

    def __init__(self, values: Values, parser: FlagParser) -> None:
        self.values, self.parser = values, parser
        self.path = Path(values["output_dir"])
        self.checkpoint: Path | None = None  # to resume from
        self.continues = False  # whether the run that is in the folder goes on

    @contextmanager
    def claimed(self, args: TrainingArguments) -> Iterator[None]:
        """Every process calls this. The first holds the lock for all, and all share a refusal."""
        with ExitStack() as held:
            with _refusing_together():
                if args.process_index == 0:
                    held.enter_context(files.locked(self.path))
            with _refusing_together():
                self._find_checkpoint()
                if args.should_save:
                    self._check_nothing_is_lost()
            yield

    def resume_command(self) -> str:
        return f"hf-attn train {shlex.quote(str(self.path / SETTINGS))} {RESUME}"

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object
    ) -> None:
        best = state.best_model_checkpoint
        if best and self.continues:  # The folder may have been copied or moved.
            own = self.path / Path(best).name
            state.best_model_checkpoint = str(own) if own.exists() else None
        if args.should_save:
            with files.staged(self.path) as staging:
                text = recipes.as_yaml(self.parser.worth_saving(self.values))
                (staging / SETTINGS).write_text(text, "utf-8")
                if not self.continues:
                    ownership.remove(ownership.written_by_a_run(self.path), inside=self.path)

    def on_save(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object
    ) -> None:
        """Keep to save_total_limit. Trainer would also delete a copy, such as checkpoint-best."""
        limit = self.values["save_total_limit"] or 0
        if limit < 1 or not args.should_save:
            return
        found = checkpoints.numbered(self.path)
        names = (f"checkpoint-{state.global_step}", Path(state.best_model_checkpoint or "").name)
        needed = [place for place in found if place.name in names]
        others = [place for place in found if place not in needed]
        others.sort(key=lambda place: not (place / checkpoints.TRAINER_STATE).exists())
        for place in others[max(limit - len(needed), 0) :]:
            ownership.remove(ownership.checkpoint_files(place), inside=self.path)

    def _find_checkpoint(self) -> None:
        if not (resume := self.values["resume_from_checkpoint"]):
            return
        place = self.path if resume.lower() in checkpoints.LAST else Path(resume)
        if place.resolve() == self.path.resolve() and self._stopped_before_saving():
            warnings.warn(
                f"hf_attn: {place} holds no whole checkpoint, so its run starts again.",
                stacklevel=1,
            )
            self.continues = True
            return
        self.checkpoint = checkpoints.resolve(place)
        self.continues = self.checkpoint.resolve().parent == self.path.resolve()
        if recipes.saved_in(file := self.checkpoint.parent / SETTINGS) is None:
            return
        saved = self.parser.read([str(file)])
        for name in FIXED:
            if saved[name] != self.values[name]:
                raise InputError(
                    f"cannot resume: {name} was {saved[name]} and is now {self.values[name]}. To "
                    f"go on as before: hf-attn train {file} {RESUME}"
                )

    def _stopped_before_saving(self) -> bool:
        return (
            recipes.saved_in(self.path / SETTINGS) is not None
            and not any((self.path / name).exists() for name in files.CONFIGS)
            and all(map(checkpoints.damage, checkpoints.numbered(self.path)))
        )

    def _check_nothing_is_lost(self) -> None:
        settings, foreign = self.path / SETTINGS, []
        if not self.continues and not files.is_empty(self.path):
            if not self.values["overwrite"]:
                raise InputError(
                    f"{self.path} is not empty. Choose another --output_dir, continue its run with "
                    f"{RESUME}, or replace it with --overwrite."
                )
            self._check_inputs_survive()
            foreign = ownership.in_the_way(self.path, merge=self.values["merge"])
        if settings.exists() and settings.stat().st_size and not recipes.saved_in(settings):
            foreign.append(settings)
        if foreign:
            raise InputError(
                f"{foreign[0]} was not written by a run of hf-attn train, and is in the way of "
                "this one. Move it, or choose another --output_dir."
            )

    def _check_inputs_survive(self) -> None:
        doomed = {file.resolve() for file in ownership.written_by_a_run(self.path)}
        models = {file.parent for file in doomed if file.name in files.CONFIGS}
        for name in ("model", "adapter", "chat_template", *recipes.SOURCES):
            given = self.values[name] or []
            for entry in given if isinstance(given, list) else [given]:
                path = Path(str(entry.get("path")) if isinstance(entry, dict) else entry)
                if path.resolve() in doomed | models:
                    raise InputError(
                        f"--overwrite would remove {path}, which is this run's --{name}. Copy it "
                        "elsewhere, or choose another --output_dir."
                    )


@contextmanager
def _refusing_together() -> Iterator[None]:
    """An InputError in one process is raised in all, so that none waits for the others."""
    message = None
    try:
        yield
    except InputError as error:
        message = str(error)
    if first := next(filter(None, from_all(message)), None):
        raise InputError(first)
