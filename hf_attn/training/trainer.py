"""`PackedTrainer`. It hands Trainer's loop a whole optimizer step as one batch."""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import asdict
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from accelerate.utils.memory import clear_device_cache
from torch import Tensor, nn
from torch.utils.data import DataLoader
from transformers.trainer_utils import SaveStrategy, TrainOutput

from hf_attn.errors import InputError
from hf_attn.parallel.ranks import from_all
from hf_attn.patches.apply import patched
from hf_attn.training import checkpoints, finite
from hf_attn.training.arguments import PackedTrainingArguments
from hf_attn.training.base import StepTrainer, as_dataloader, loader_of, temporarily
from hf_attn.training.batches import MicroBatch
from hf_attn.training.division import can_carry
from hf_attn.training.fitting import Fitter, is_out_of_memory
from hf_attn.training.loader import PackedLoader
from hf_attn.training.meter import Meter
from hf_attn.training.objective import Loss, Objective, TokenLoss, TokenLossFunction
from hf_attn.training.sources import IndexedData, Rows
from hf_attn.training.step import Step


class PackedTrainer(StepTrainer):
    """A `Trainer` that packs its samples, with a result that does not depend on the ranks.

    It takes Trainer's arguments, with `PackedTrainingArguments`, and data sets of `input_ids` and
    `labels`. The model is patched while it runs, unless it already was.

    >>> import tempfile
    >>> from transformers import LlamaConfig, LlamaForCausalLM
    >>> model = LlamaForCausalLM(LlamaConfig(num_hidden_layers=1, hidden_size=64, vocab_size=9))
    >>> args = PackedTrainingArguments(tempfile.mkdtemp(), max_tokens=64, disable_tqdm=True)
    >>> PackedTrainer(model, args).predict([[5, 6, 7], [8, 5]]).label_ids.tolist()
    [[-100, 6, 7], [-100, 5, -100]]

    Args:
        token_loss: `token_loss(logprobs, columns)` gives each token's loss in place of the
            cross-entropy. All are shaped like the labels, and `columns` holds `args.keep_columns`.
            The step's loss is the mean over its targets on all ranks.
        objective: Private to hf_attn's own commands.
    """

    def __init__(
        self,
        model: nn.Module | None = None,
        args: PackedTrainingArguments | None = None,
        *others: Any,
        token_loss: TokenLossFunction | None = None,
        objective: Objective | None = None,
        **named: Any,
    ) -> None:
        args = PackedTrainingArguments("tmp_trainer") if args is None else args
        if token_loss is not None:
            if objective is not None:
                raise InputError("give token_loss or objective, and not both")
            objective = TokenLoss(token_loss, getattr(args, "keep_columns", None) or ())
        super().__init__(model, args, *others, objective=objective or Objective(), **named)
        self._meter = Meter()
        self.add_callback(self._meter)
        self._stop = False  # Set it on any rank, and all save a checkpoint and stop.

    def train(
        self, resume_from_checkpoint: str | Path | bool | None = None, *others: Any, **named: Any
    ) -> TrainOutput:
        """`resume_from_checkpoint` is a checkpoint, a run's folder, or True for `output_dir`."""
        self._resumed: Path | None = None
        if resume_from_checkpoint:
            place = (
                self.args.output_dir if resume_from_checkpoint is True else resume_from_checkpoint
            )
            self._resumed = checkpoints.resolve(Path(str(place)))
            if len(set(from_all(self._resumed.name))) > 1:
                raise InputError("the nodes found different checkpoints: name one that all have")
            self._objective.load(self._resumed)
        self._meter.reset()
        self._guard: finite.FiniteGuard | None = None  # made once there is an optimizer
        self._started, self._has_checkpoint = time.time(), self._resumed is not None
        self._updated = self._has_checkpoint or (self._updated and self.model_init is None)
        with ExitStack() as self._until_trained:
            self._until_trained.enter_context(self._taking_over())
            self._until_trained.callback(setattr, self, "is_in_train", False)
            output: TrainOutput = super().train(
                str(self._resumed) if self._resumed else None, *others, **named
            )
        if self._guard:
            self._guard.check()
        finite.check_weights(self.state.global_step, self.model, self.accelerator)
        return output

    def get_train_dataloader(self) -> DataLoader[Step]:
        if self.train_dataset is None:
            raise InputError("training needs a train_dataset")
        packing = {**self.args._packing(), "samples_per_step": self._samples_per_step()}
        if not self.is_in_train:
            return as_dataloader(self._open(self.train_dataset, packing))
        self._until_trained.enter_context(patched(self.model))  # now that `model_init` has run
        self._objective.prepare(self)
        self._loader = self._open_for_training(self.train_dataset, packing)
        self._fitter = Fitter(self.model, self.accelerator, self._loader, self._until_trained)
        self._fitter.fit()
        self._loader._builder.division.carry = can_carry(self.model, self._objective)
        self._steps = _endless(self._loader)
        self._data_state = self._loader.state_dict()  # as of the last update
        return as_dataloader(self._loader)

    def _open_for_training(self, dataset: Rows, packing: dict[str, Any]) -> PackedLoader:
        if self._resumed is None or self.args.ignore_data_skip:
            return self._open(dataset, packing)
        if (state := checkpoints.read_state(self._resumed)) is None:
            raise InputError(
                f"cannot resume: {self._resumed} does not say which samples come next, as another "
                "trainer wrote it. Set ignore_data_skip=True to start the data anew."
            )
        if state["samples_per_rank"] == self._samples_per_rank() and state["samples_per_step"]:
            packing["samples_per_step"] = state["samples_per_step"]
        loader = self._open(dataset, packing)
        loader.load_state_dict(state)
        return loader

    def _init_training_state(self, max_steps: int, *others: Any, **named: Any) -> tuple[int, int]:
        """Trainer would take one more step in a run that has finished."""
        epochs, steps = super()._init_training_state(max_steps, *others, **named)
        if self.state.global_step >= max_steps:
            return self.state.num_train_epochs, 0
        return epochs, steps

    def _samples_per_rank(self) -> int:
        name = "gradient_accumulation_steps"
        accumulation: int = self._given.get(name, getattr(self.args, name))
        return self.args.per_device_train_batch_size * accumulation

    def _samples_per_step(self) -> int:
        return self._samples_per_rank() * self._ranks.count

    def get_batch_samples(self, *_: object, **__: object) -> tuple[list[Step], None]:
        """The loader knows where it stands, so Trainer's own iterator is left untouched."""
        if not self._updated:
            held_out = self.eval_dataset
            others = held_out.values() if isinstance(held_out, dict) else [held_out]
            for dataset in (self.train_dataset, *others):
                if dataset is not None:
                    self._show_to_objective(dataset)
        self._meter.start()
        self._loader._stop = self._stop
        return [next(self._steps)], None

    def training_step(self, model: nn.Module, inputs: Any, *_: object, **__: object) -> Tensor:
        step: Step = inputs
        model.train()
        getattr(self.optimizer, "train", lambda: None)()  # Schedule-free optimizers have modes.
        while (too_large := self._forward_and_backward(model, step)) is not None:
            model.zero_grad()
            clear_device_cache(garbage_collection=True)
            self._fitter.make_room(too_large)
            step = self._loader._builder.build(too_large.global_batch)
        for batch, loss in self._losses:
            self._meter.add_metrics(loss.metric_sums, batch.loss_count)
        every = self.args.torch_empty_cache_steps
        if every and self.state.global_step % every == 0:
            clear_device_cache()
        self._meter.count(step.metadata)
        self.state.num_input_tokens_seen += sum(step.metadata.tokens)
        if step.metadata._work[0].stop or (self._stop and self.args.world_size == 1):
            self.control.should_save = self.control.should_training_stop = True
        return torch.stack([loss.mean for _, loss in self._losses]).sum()

    def _forward_and_backward(self, model: nn.Module, step: Step) -> MicroBatch | None:
        """Leaves the losses in `_losses`. Returns the batch that ran out of memory, if any."""
        self._losses: list[tuple[MicroBatch, Loss]] = []
        try:
            for batch, weight in step._accumulate(model):
                loss = self._loss(model, batch)
                self.accelerator.backward(part := loss.mean * weight)
                part = part.detach().to(self.args.device, torch.float32)
                sums = {name: value.detach() for name, value in loss.metric_sums.items()}
                self._losses.append((batch, Loss(part, sums)))
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            return step._micro_batches[min(len(self._losses), len(step._micro_batches) - 1)]
        return None

    def _get_grad_norm(self, model: nn.Module, grad_norm: Tensor | None = None) -> Tensor:
        """Trainer's last call before the update, and so the place to refuse a bad one."""
        norm: Tensor = super()._get_grad_norm(model, grad_norm)
        step = finite.UncheckedStep(
            number=self.state.global_step + 1,
            rows=[[sample.where for sample in batch.samples] for batch, _ in self._losses],
            losses=torch.stack([loss.mean for _, loss in self._losses]),
            on_failure=self._return_here(model),
        )
        assert self.optimizer is not None
        self._guard = self._guard or finite.FiniteGuard(self.accelerator, self.optimizer)
        self._guard.before_update(step, norm)
        self._updated, self._data_state = True, self._loader.state_dict()
        return norm

    def _return_here(self, model: nn.Module) -> Callable[[], None]:
        """What takes the run back to before this step's update, and leaves it a checkpoint."""
        assert self.optimizer is not None and self.lr_scheduler is not None
        scheduler, groups = self.lr_scheduler, self.optimizer.param_groups
        progress = {name: getattr(self.state, name) for name in ("global_step", "epoch")}
        data, schedule = self._data_state, scheduler.state_dict()
        rates = [group["lr"] for group in groups]

        def go_back() -> None:
            model.zero_grad()
            vars(self.state).update(progress)
            self._data_state = data
            scheduler.load_state_dict(schedule)
            for group, rate in zip(groups, rates, strict=True):
                group["lr"] = rate
            # An earlier checkpoint is likelier to be healthy, and a new one could rotate it away.
            unsaved = self.state.global_step and not self._has_checkpoint
            if unsaved and self.args.save_strategy != SaveStrategy.NO:
                self._save_checkpoint(model, self._trial)

        return go_back

    def _maybe_log_save_evaluate(self, *given: Any, **named: Any) -> None:
        control = self.control
        shown = control.should_log or control.should_save or control.should_evaluate
        if self._guard and (shown or control.should_training_stop):
            self._guard.check()
        super()._maybe_log_save_evaluate(*given, **named)

    def _save_checkpoint(self, *given: Any, **named: Any) -> None:
        finite.check_weights(self.state.global_step, self.model, self.accelerator)
        super()._save_checkpoint(*given, **named)
        self._has_checkpoint = True

    def num_examples(self, dataloader: DataLoader[Step]) -> int:
        data = loader_of(dataloader)._data
        return len(data.lengths) if isinstance(data, IndexedData) else 0

    def floating_point_ops(self, inputs: Any) -> int:
        metadata = inputs.metadata
        return int(
            6 * metadata._work[metadata.rank].computed * self._weights // self._ranks.tp_size
        )

    @cached_property
    def _weights(self) -> int:
        return int(self.model.num_parameters(exclude_embeddings=True))

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        finished = "train_runtime" in logs
        if self._given and (finished or "loss" in logs):
            logs |= self._meter.read(self.args.device.type, whole_run=finished)
            logs |= self._meter.read_metrics(self.accelerator, self._objective)
            if finished or not any("loss" in earlier for earlier in self.state.log_history):
                logs |= self._loader._data.shares()
            if not self.args.share_prefixes:
                logs.pop("shared_tokens", None)
        if self._given and finished:
            logs["train_samples_per_second"] = self._meter.run.samples / logs["train_runtime"]
            logs |= {name: n for name, n in asdict(self._loader._data.counts).items() if n}
        with temporarily(self.args, self._given):
            super().log(logs, start_time)

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        if _internal_call and output_dir is not None and self.is_in_train:  # a checkpoint
            state = self._data_state | {"samples_per_rank": self._samples_per_rank()}
            self._begin_checkpoint(Path(output_dir), state | {"run_started": self._started})
            if self.args.should_save:
                self._objective.save(Path(output_dir))
        with temporarily(self.args, self._given):
            super().save_model(output_dir, _internal_call)


def _endless(loader: PackedLoader) -> Iterator[Step]:
    while True:
        yield from loader
