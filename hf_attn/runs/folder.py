"""A run's folder: used by one run at a time, never overwritten unasked, and always resumable."""

import logging
import re
import shutil
import tempfile
import warnings
import zlib
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments
from transformers.trainer import TRAINING_ARGS_NAME

from hf_attn.errors import InputError, is_full_disk
from hf_attn.parallel.ranks import from_all
from hf_attn.runs import hub, recipes, result, saving
from hf_attn.runs.base_model import BaseModel
from hf_attn.runs.config import DEFAULTS, OBJECTIVE_FLAGS, RunConfig
from hf_attn.runs.recipes import RESUME, SETTINGS
from hf_attn.runs.result import ADAPTER, CONFIGS, EITHER, LOADED, MERGED, MODEL, RECORD, Result
from hf_attn.training import checkpoints
from hf_attn.training.finite import NonFiniteError

EARLIER_SETTINGS = "settings.earlier.yaml"  # of a result that --overwrite has yet to replace
# What `eval` takes from a run, and what more it takes to find the rows that the run held out.
READING = (
    "columns encoding train_on chat_template_kwargs template_date max_pixels seed data_seed"
).split()
HOLDING_OUT = (
    "split streaming skip_bad_rows max_samples group_column keep_copies_together "
    "max_length overlong"
).split()

# What Trainer writes into a checkpoint beside the model.
TRAINING_STATE = (
    r"(hf_attn|trainer)_state\.json|(optimizer|scheduler|scaler)\.(pt|bin)|rng_state(_\d+)?\.pth"
    r"|reference_logprobs\.safetensors|README\.md|pytorch_model_fsdp\.bin|\.tmp\w+"
    r"|(pytorch_model_fsdp|optimizer)_\d+/[^/]+"
)
logger = logging.getLogger("hf_attn")


class RunFolder:
    """`--output_dir`. It is checked first, and changes only once training begins.

    Attributes:
        checkpoint: The one to resume from, if any.
        continues: Whether the run that is in the folder goes on.
    """

    def __init__(self, config: RunConfig) -> None:
        self.config, self.path = config, Path(config.output_dir)
        self.checkpoint: Path | None = None
        self.continues = False

    @contextmanager
    def claimed(self, args: TrainingArguments) -> Iterator[None]:
        """Every process calls this. One that saves holds the lock, and all share a refusal."""
        with ExitStack() as held:
            with refusing_together():
                if args.should_save:
                    held.enter_context(result.locked(self.path))
            with refusing_together():
                self._find_checkpoint()
                may_change = self.continues or self.config.overwrite
                if args.should_save and not may_change and not result.is_empty(self.path):
                    raise InputError(
                        f"{self.path} is not empty. Choose another --output_dir, continue its run "
                        f"with {RESUME}, or replace it with --overwrite."
                    )
            yield

    @property
    def described_checkpoint(self) -> Path | None:
        """`checkpoint`, unless accelerate's FSDP saved it as bare shards, without a config."""
        is_bare = self.checkpoint and (self.checkpoint / "pytorch_model_fsdp_0").exists()
        return None if is_bare else self.checkpoint

    def resume_command(self) -> str:
        trust = " --trust_remote_code" if self.config.trust_remote_code else ""
        return recipes.resume_command(self.path) + trust

    def check(self, base: BaseModel) -> None:
        """Refuse a run that would not go on as it began, or that would cost the user a file."""
        if self.checkpoint and base.differs_from_base_of(self.checkpoint):
            raise InputError(
                f"cannot resume: {base.name} has other weights than the model that this run "
                "started from. Name that one with --model."
            )
        start = self.checkpoint and Result.read(self.checkpoint).reading.get("start_checksums")
        if start and not base.has_checksums(*start):
            raise InputError(
                "cannot resume: --adapter is not the one that this run started from. Name that "
                "one, or leave the flag out."
            )
        ours = set(recorded_in(self.path).unchanged_files(self.path))
        ours.update(*map(_checkpoint_files, checkpoints.numbered(self.path)))
        if not self.continues:
            self._check_inputs_survive(ours, base)
        if foreign := sorted(self._in_the_way(base) - ours):
            raise InputError(
                f"{foreign[0]} was not written by a run of hf-attn train, or has changed since, "
                "and is in the way of this one. Move it, or choose another --output_dir."
            )

    def begin(self, base: BaseModel) -> None:
        """Save the settings. An overwritten run loses its checkpoints, but not yet its result."""
        settings, earlier = self.path / SETTINGS, recorded_in(self.path)
        if earlier.files:
            with result.publishing(self.path, earlier) as staging:
                if not self.continues and settings.exists() and not self._is_overwriting():
                    shutil.copyfile(settings, staging / EARLIER_SETTINGS)
        with result.scratch(self.path) as staging:
            (staging / SETTINGS).write_text(recipes.as_settings(self._settings(base)), "utf-8")
            result.flush(staging / SETTINGS)
            for place in [] if self.continues else checkpoints.numbered(self.path):
                self.remove_checkpoint(place)
            (staging / SETTINGS).replace(settings)

    @contextmanager
    def place_for_weights(self) -> Iterator[Path]:
        """Where the trainer saves. If anything fails before they are published, they stay."""
        with result.scratch(self.path) as trained:
            try:
                yield trained
            except BaseException as error:
                is_whole = (trained / TRAINING_ARGS_NAME).exists()  # Trainer writes that last.
                has_copy = is_full_disk(error) and checkpoints.numbered(self.path)
                if is_whole and not has_copy and not isinstance(error, NonFiniteError):
                    kept = trained.rename(tempfile.mkdtemp(prefix="unverified-", dir=self.path))
                    logger.info(f"no result is published. The trained weights are in {kept}")
                raise

    def new_result(self, base: BaseModel) -> Result:
        checksums = [base.checksum, base.adapter_checksum]
        reading = _reading(self._settings(base)) | {"start_checksums": checksums}
        return Result(base_checksum=base.checksum, reading=reading)

    @contextmanager
    def publishing_result(self, base: BaseModel) -> Iterator[Path]:
        """It replaces all of an overwritten run, but not a merged model of this run's own."""
        files = recorded_in(self.path).files
        keeps = self.config.merge or not self._is_overwriting()
        merged = {name: x for name, x in files.items() if keeps and name.startswith(f"{MERGED}/")}
        with result.publishing(self.path, replace(self.new_result(base), files=merged)) as staging:
            yield staging
        if not self.config.merge and (self.path / MERGED / "config.json").exists():
            stale = f"hf_attn: {self.path / MERGED} holds an earlier model, not this run's result."
            warnings.warn(stale, stacklevel=1)

    @contextmanager
    def publishing_merged(self) -> Iterator[Path]:
        current = Result.read(self.path)
        rest = {name: x for name, x in current.files.items() if not name.startswith(f"{MERGED}/")}
        with result.publishing(self.path, replace(current, files=rest)) as staging:
            (staging / MERGED).mkdir()
            yield staging / MERGED

    def remove_checkpoint(self, place: Path) -> None:
        if _checkpoint_files(place):
            result.recover(place)
            result.remove(_checkpoint_files(place), inside=self.path)

    def _settings(self, base: BaseModel) -> dict[str, Any]:
        return self.config.as_flags() | {"model": base.name, "revision": base.revision}

    def _is_overwriting(self) -> bool:
        """Whether the result in the folder is still that of the run before."""
        return EARLIER_SETTINGS in Result.read(self.path).files

    def _find_checkpoint(self) -> None:
        if (place := place_to_resume(self.config.as_flags())) is None:
            return
        if place.resolve() == self.path.resolve() and self._stopped_before_saving():
            warnings.warn(
                f"hf_attn: {place} holds no whole checkpoint, so its run starts again.",
                stacklevel=1,
            )
            self.continues = True
            return
        self.checkpoint = checkpoints.resolve(place)
        self.continues = self.checkpoint.resolve().parent == self.path.resolve()

    def _stopped_before_saving(self) -> bool:
        has_result = any((self.path / name).exists() for name in CONFIGS)
        return (
            recipes.saved_in(self.path / SETTINGS) is not None
            and (self._is_overwriting() or not has_result)
            and all(map(checkpoints.damage, checkpoints.numbered(self.path)))
        )

    def _in_the_way(self, base: BaseModel) -> set[Path]:
        """What the run would write over or through, and what would be loaded as its result."""
        inner = [] if self.continues else checkpoints.numbered(self.path)
        inner += [self.path / MERGED] if self.config.merge else []
        links, places = {place for place in inner if place.is_symlink()}, [self.path, *inner]
        patterns = (LOADED, *map(re.escape, saving.companion_files(base)))
        found = links.union(*(_files_matching(place, *patterns) for place in places))
        settings = self.path / SETTINGS
        if settings.exists() and settings.stat().st_size and not recipes.saved_in(settings):
            found.add(settings)
        return found

    def _check_inputs_survive(self, ours: set[Path], base: BaseModel) -> None:
        doomed = {file.resolve() for file in ours}
        doomed |= {file.parent for file in doomed if file.name in CONFIGS}
        flags = self._settings(base)
        for name in ("model", "adapter", "chat_template", *recipes.SOURCES):
            for path in _paths(flags[name]):
                if path.resolve() in doomed:
                    raise InputError(
                        f"--overwrite would remove {path}, which is this run's --{name}. Copy it "
                        "elsewhere, or choose another --output_dir."
                    )


class FolderKeeper(TrainerCallback):
    """Begins the folder's run, completes each checkpoint, and keeps to --save_total_limit."""

    def __init__(self, folder: RunFolder, base: BaseModel) -> None:
        self.folder, self.base = folder, base

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object
    ) -> None:
        best = state.best_model_checkpoint
        if best and self.folder.continues:  # The folder may have been copied or moved.
            own = self.folder.path / Path(best).name
            state.best_model_checkpoint = str(own) if own.exists() else None
        if args.should_save:
            self.folder.begin(self.base)

    def on_save(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object
    ) -> None:
        if not args.should_save:
            return
        latest = self.folder.path / f"checkpoint-{state.global_step}"
        result.recover(latest)
        with result.publishing(latest, self.folder.new_result(self.base)) as staging:
            saving.write_companions(self.base, staging)
        for file in latest.glob("*.safetensors"):  # whose writer ignores the umask
            shutil.copymode(latest / RECORD, file)

        # Trainer's own limit would also delete a copy, such as checkpoint-best.
        limit, found = self.folder.config.save_total_limit or 0, checkpoints.numbered(latest.parent)
        needed = {latest.name, Path(state.best_model_checkpoint or latest).name}
        others = [place for place in found if place.name not in needed]
        others.sort(key=lambda place: not (place / checkpoints.TRAINER_STATE).exists())
        for place in others[max(limit - len(needed), 0) :] if limit > 0 else ():
            self.folder.remove_checkpoint(place)


def place_to_resume(flags: Mapping[str, Any]) -> Path | None:
    """The checkpoint, or the run's folder, that --resume_from_checkpoint names."""
    if not (resume := flags.get("resume_from_checkpoint")):
        return None
    return Path(flags.get("output_dir") or "" if resume.lower() in checkpoints.LAST else resume)


def recorded_in(folder: Path) -> Result:
    """The result in a run's folder. Earlier releases kept no record, so theirs goes by names."""
    saved = recipes.saved_in(folder / SETTINGS)
    if (folder / RECORD).exists() or saved is None or not recipes.is_from_earlier_release(saved):
        return Result.read(folder)
    files = _files_matching(folder, ADAPTER if saved["lora_rank"] else MODEL, EITHER)
    if files and saved.get("merge") and not (folder / MERGED / RECORD).exists():
        files += _files_matching(folder / MERGED, MODEL, EITHER)
    files += hub.own_card_and_plot(folder)
    names = (file.relative_to(folder).as_posix() for file in files)
    stamps = {name: result.stamp_of(folder / name) for name in names}
    return Result(files=stamps, reading=reading_of_result(folder))


def inherited_flags(given: Mapping[str, Any]) -> dict[str, Any]:
    """What `eval` and `generate` take from the run that made their model, beside these flags."""
    reading = reading_of_result(Path(given.get("adapter") or given.get("model") or ""))
    names = {*READING, *(HOLDING_OUT if given.get("holdout") else ())}
    if "objective" not in given:
        names.update(OBJECTIVE_FLAGS)
    if not _path_checksums(given.get("data")) <= set(reading.get("encoded", ())):
        names.remove("encoding")  # which holds for the run's own files alone
    return {name: reading[name] for name in (names & reading.keys()) - given.keys()}


def reading_of_result(folder: Path) -> Mapping[str, Any]:
    """The `Result.reading` of the run that left this result, checkpoint or merged model."""
    is_inside = folder.name == MERGED or folder.name.startswith("checkpoint-")
    for place in (folder, folder.parent) if is_inside else (folder,):
        if (place / RECORD).exists():
            return Result.read(place).reading
        if saved := recipes.saved_in(place / SETTINGS):
            return _reading(recipes.EARLIER_DEFAULTS | saved)
    return {}


def _reading(flags: Mapping[str, Any]) -> dict[str, Any]:
    """The settings that go into a result's record, for `inherited_flags` and `eval`'s reference."""
    reading = {name: flags[name] for name in READING + HOLDING_OUT if flags.get(name) is not None}
    columns = [x.get("columns") if isinstance(x, dict) else None for x in _each(flags.get("data"))]
    if any(columns) and columns.count(columns[0]) == len(columns):
        reading["columns"] = columns[0]
    if "encoding" in reading:
        encoded = _path_checksums(flags.get("data")) | _path_checksums(flags.get("eval_data"))
        reading["encoded"] = sorted(encoded)
    if flags.get("objective") not in (None, DEFAULTS["objective"]):
        reading |= {name: flags[name] for name in OBJECTIVE_FLAGS if name in flags}
        start = {name: flags.get(name) for name in ("model", "revision", "adapter")}
        reading["started_from"] = recipes.with_paths(start, recipes.absolute)
    return reading


def _each(value: object) -> list[Any]:
    return value if isinstance(value, list) else [value] if value else []


def _paths(value: object) -> list[Path]:
    """Those that a flag names. A source may be a mapping."""
    return [Path(str(x.get("path") if isinstance(x, dict) else x)) for x in _each(value)]


def _path_checksums(sources: object) -> set[int]:
    """By these the same sources are known again, while the record names none of their paths."""
    return {zlib.crc32(bytes(path.resolve())) for path in _paths(sources)}


@contextmanager
def refusing_together() -> Iterator[None]:
    """An InputError in one process is raised in all, so that none waits for the others."""
    message = None
    try:
        yield
    except InputError as error:
        message = str(error)
    if first := next(filter(None, from_all(message)), None):
        raise InputError(first)


def _checkpoint_files(place: Path) -> list[Path]:
    """In an order to remove them in: half removed, a checkpoint is not whole, but still ours."""
    if not (place / checkpoints.STATE).exists() or place.is_symlink():
        return []
    named = _files_matching(place, ADAPTER, MODEL, EITHER, TRAINING_STATE, re.escape(RECORD))
    files = {x for x in named if result.is_plain_file(place, x.relative_to(place).as_posix())}
    files.update(Result.read(place).unchanged_files(place))
    order = {checkpoints.TRAINER_STATE: -1, RECORD: 1, checkpoints.STATE: 2}
    return sorted(files, key=lambda file: order.get(file.name, 0))


def _files_matching(folder: Path, *patterns: str) -> list[Path]:
    wanted = re.compile("|".join(patterns))
    paths = [*folder.glob("*"), *folder.glob("*/*")]
    return [x for x in paths if wanted.fullmatch(x.relative_to(folder).as_posix()) and x.is_file()]
