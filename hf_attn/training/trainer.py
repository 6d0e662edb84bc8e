"""`PackedTrainer`. It hands Trainer's loop a whole optimizer step as one batch."""

import time
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import asdict, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from accelerate.utils.memory import clear_device_cache
from torch import Tensor, nn
from torch.utils.data import DataLoader, IterableDataset
from transformers import Trainer
from transformers.trainer_utils import EvalLoopOutput, SaveStrategy

from hf_attn.errors import InputError
from hf_attn.packing.planner import StepSize
from hf_attn.parallel.ranks import Ranks, from_all, tensor_parallel_size
from hf_attn.patches.apply import patched, why_not_shared
from hf_attn.training import checkpoints, evaluation, guards
from hf_attn.training.arguments import PackedTrainingArguments
from hf_attn.training.batches import MicroBatch
from hf_attn.training.loader import PackedLoader
from hf_attn.training.meter import Meter
from hf_attn.training.objective import Loss, Objective
from hf_attn.training.resumable import ResumableTrainer
from hf_attn.training.sources import IndexedData, Rows
from hf_attn.training.step import Step

# What Trainer would do with these, the steps have done already.
TAKEN_OVER = {
    "gradient_accumulation_steps": 1,
    "include_num_input_tokens_seen": "no",
    "average_tokens_across_devices": False,
}
FORWARDS_PER_EVAL_STEP = 4


class PackedTrainer(ResumableTrainer):
    """A `Trainer` that packs its samples, with a result that does not depend on the ranks.

    It takes Trainer's arguments, with `PackedTrainingArguments`, and data sets of `input_ids` and
    `labels`. The model is patched while it runs, unless it already was.
    """

    args: PackedTrainingArguments

    def __init__(
        self,
        model: nn.Module | None = None,
        args: PackedTrainingArguments | None = None,
        *others: Any,
        objective: Objective | None = None,
        **named: Any,
    ) -> None:
        args = PackedTrainingArguments("tmp_trainer") if args is None else args
        guards.check_arguments(args, model, others[0] if others else named.get("data_collator"))
        config = getattr(model, "config", None)
        # Trainer refuses to save a sharded model's optimizer, and switches the cache off for good.
        during: dict[str, Any] = (
            {"save_strategy": SaveStrategy.NO} if guards.is_distributed(model) else {}
        )
        if args.ddp_find_unused_parameters is None and model is not None:
            during["ddp_find_unused_parameters"] = guards.may_leave_weights_unused(model, args)
        kept = {"use_cache": config.use_cache} if config and hasattr(config, "use_cache") else {}
        with _setting(args, during), _setting(config, kept):
            super().__init__(model, args, *others, **named)
        tp_size = tensor_parallel_size(self.model, self.accelerator)
        self._ranks = Ranks(self.accelerator.num_processes, tp_size)
        self._meter, self._objective = Meter(), objective or Objective()
        self._objective.check(self)
        self._given: dict[str, Any] = {}  # the user's values of TAKEN_OVER, while ours are in force
        self._stop = False  # Set it on any rank, and all save a checkpoint and stop.
        self.add_callback(self._meter)
        self._own_loss = type(self).compute_loss is not Trainer.compute_loss  # It may read logits.
        if (smoother := self.label_smoother) is not None:
            # Trainer shifts the labels only for class names that it knows, which FSDP's are not.
            vars(self)["label_smoother"] = lambda *given, **named: smoother(
                *given, **named | {"shift_labels": True}
            )

    def train(self, resume_from_checkpoint: Any = None, *others: Any, **named: Any) -> Any:
        """`resume_from_checkpoint` is a checkpoint, a run's folder, or True for `output_dir`."""
        self._resumed: Path | None = None
        if resume_from_checkpoint:
            place: Any = resume_from_checkpoint
            place = self.args.output_dir if place is True else place
            self._resumed = checkpoints.resolve(Path(place))
            if len(set(from_all(self._resumed.name))) > 1:
                raise InputError("the nodes found different checkpoints: name one that all have")
        self._meter.reset()
        self._started = time.time()
        with ExitStack() as self._until_trained:
            self._until_trained.enter_context(self._taking_over())
            self._until_trained.callback(setattr, self, "is_in_train", False)
            return super().train(str(self._resumed) if self._resumed else None, *others, **named)

    def get_train_dataloader(self) -> DataLoader[Step]:
        if self.train_dataset is None:
            raise InputError("training needs a train_dataset")
        packing = {**self.args._packing(), "samples_per_step": self._samples_per_step()}
        if not self.is_in_train:
            return _as_dataloader(self._open(self.train_dataset, packing))
        self._until_trained.enter_context(self._patched())  # now that `model_init` has run
        if packing["share_prefixes"] and (reason := why_not_shared(self.model, training=True)):
            warnings.warn(f"hf_attn: share_prefixes is off, as {reason}.", stacklevel=1)
            packing["share_prefixes"] = False
        self._loader = self._open_for_training(packing)
        self._steps = _endless(self._loader)
        return _as_dataloader(self._loader)

    def _open_for_training(self, packing: dict[str, Any]) -> PackedLoader:
        if self._resumed is None or self.args.ignore_data_skip:
            return self._open(self.train_dataset, packing)
        if (state := checkpoints.read_state(self._resumed)) is None:
            raise InputError(
                f"cannot resume: {self._resumed} does not say which samples come next, as another "
                "trainer wrote it. Set ignore_data_skip=True to start the data anew."
            )
        if state["samples_per_rank"] == self._samples_per_rank() and state["samples_per_step"]:
            packing["samples_per_step"] = state["samples_per_step"]
        loader = self._open(self.train_dataset, packing)
        loader.load_state_dict(state)
        return loader

    def _open(self, dataset: Rows, packing: dict[str, Any]) -> PackedLoader:
        with self._patched():
            return PackedLoader(
                dataset, self.model, self.accelerator, **packing, _objective=self._objective
            )

    def _patched(self) -> AbstractContextManager[None]:
        return patched(self.model, fused_loss=not self._own_loss)

    def _loss(self, model: nn.Module, batch: MicroBatch) -> Loss:
        with self.compute_loss_context_manager(), ExitStack() as checks:
            if self._own_loss:
                checks.enter_context(guards.boundaries_arrive(self.model, batch.inputs))
            return self._objective.loss(self, model, batch)

    def _samples_per_rank(self) -> int:
        name = "gradient_accumulation_steps"
        accumulation: int = self._given.get(name, getattr(self.args, name))
        return self.args.per_device_train_batch_size * accumulation

    def _samples_per_step(self) -> int:
        return self._samples_per_rank() * self._ranks.count

    def get_batch_samples(self, *_: Any, **__: Any) -> tuple[list[Step], None]:
        """The loader knows where it stands, so Trainer's own iterator is left untouched."""
        self._meter.start()
        self._loader._stop = self._stop
        return [next(self._steps)], None

    def training_step(
        self, model: nn.Module, inputs: Any, num_items_in_batch: Any = None
    ) -> Tensor:
        step: Step = inputs
        model.train()
        getattr(self.optimizer, "train", lambda: None)()  # Schedule-free optimizers have modes.
        total = torch.zeros((), device=self.args.device)
        for batch, weight in step._accumulate(model):
            loss = self._loss(model, batch)
            self.accelerator.backward(loss.mean * weight)
            total += loss.mean.detach().to(total.device) * weight
            self._meter.add_metrics(loss.metric_sums, batch.loss_count)
        every = self.args.torch_empty_cache_steps
        if every and self.state.global_step % every == 0:
            clear_device_cache()
        self._meter.count(step.metadata)
        self.state.num_input_tokens_seen += sum(step.metadata.tokens)
        if step.metadata._work[0].stop or (self._stop and self.args.world_size == 1):
            self.control.should_save = self.control.should_training_stop = True
        return total

    def num_examples(self, dataloader: Any) -> int:
        data = dataloader.dataset.loader._data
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
            logs |= self._meter.read_metrics(self.accelerator)
            if not self.args.share_prefixes:
                logs.pop("shared_tokens", None)
        if self._given and finished:
            logs["train_samples_per_second"] = self._meter.run.samples / logs["train_runtime"]
            logs |= {name: n for name, n in asdict(self._loader._data.counts).items() if n}
        with _setting(self.args, self._given):
            super().log(logs, start_time)

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        if _internal_call and output_dir is not None and self.is_in_train:  # a checkpoint
            state = self._loader.state_dict() | {"samples_per_rank": self._samples_per_rank()}
            self._begin_checkpoint(Path(output_dir), state | {"run_started": self._started})
        with _setting(self.args, self._given):
            super().save_model(output_dir, _internal_call)

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        if isinstance(eval_dataset, str) and isinstance(self.eval_dataset, dict):
            eval_dataset = self.eval_dataset[eval_dataset]
        eval_dataset = self.eval_dataset if eval_dataset is None else eval_dataset
        if eval_dataset is None:
            raise InputError("evaluation needs an eval_dataset")
        return self._in_order(eval_dataset)

    def get_test_dataloader(self, test_dataset: Rows) -> DataLoader[Step]:
        return self._in_order(test_dataset, _keep_all=True)

    def _in_order(self, dataset: Rows, **purpose: bool) -> DataLoader[Step]:
        packing = self.args._packing() | {"seed": None, "group_column": None, "tokens_per_step": 1}
        loader = self._open(dataset, packing | purpose)
        tokens = FORWARDS_PER_EVAL_STEP * self._ranks.count * loader._max_tokens
        loader._size = StepSize(tokens=tokens, samples=0)
        loader._seek(0)
        return _as_dataloader(loader)

    def evaluation_loop(
        self,
        dataloader: Any,
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> EvalLoopOutput:
        args = self.args
        loss_only = prediction_loss_only or (
            prediction_loss_only is None and args.prediction_loss_only
        )
        predictions = evaluation.Predictions(self, must_keep=description == "Prediction")
        extra = {"return_logits": self._own_loss or not loss_only}
        # The router's balance belongs to a forward, not to a sample: it would move with the layout.
        if getattr(self.model.config.get_text_config(), "output_router_logits", False):
            extra["output_router_logits"] = False

        def forward(batch: MicroBatch) -> Loss:
            return self._loss(self.model, replace(batch, inputs=batch.inputs | extra))

        was_training = self.model.training
        with self._patched(), self._taking_over():
            if self.is_fsdp_enabled and not self.accelerator._models:
                raise InputError("accelerate's FSDP shards in train(): use eval_on_start=True")
            if not self.is_in_train and (args.fp16_full_eval or args.bf16_full_eval):
                self.model.to(args.device, torch.float16 if args.fp16_full_eval else torch.bfloat16)
            self.model.eval()
            getattr(self.optimizer, "eval", lambda: None)()
            self.callback_handler.eval_dataloader = dataloader
            with self.accelerator.autocast():
                output = evaluation.evaluate(
                    self, dataloader, forward, None if loss_only else predictions
                )
        self.model.train(was_training)
        prefix = f"{metric_key_prefix}_"
        metrics = {prefix + k.removeprefix(prefix): v for k, v in (output.metrics or {}).items()}
        return output._replace(metrics=metrics)

    @contextmanager
    def _taking_over(self) -> Iterator[None]:
        given = self._given or {name: getattr(self.args, name) for name in TAKEN_OVER}
        with _setting(self, {"_given": given}), _setting(self.args, TAKEN_OVER):
            yield


class _Steps(IterableDataset[Step]):
    def __init__(self, loader: PackedLoader) -> None:
        self.loader = loader

    def __iter__(self) -> Iterator[Step]:
        return iter(self.loader)

    def __len__(self) -> int:
        return len(self.loader)


def _as_dataloader(loader: PackedLoader) -> DataLoader[Step]:
    """Trainer wants a real one. With its own generator, it leaves dropout's random stream alone."""
    return DataLoader(_Steps(loader), batch_size=None, generator=torch.Generator())


def _endless(loader: PackedLoader) -> Iterator[Step]:
    while True:
        yield from loader


@contextmanager
def _setting(owner: Any, values: dict[str, Any]) -> Iterator[None]:
    before = {name: getattr(owner, name) for name in values}
    try:
        for name, value in values.items():
            setattr(owner, name, value)
        yield
    finally:
        for name, value in before.items():
            setattr(owner, name, value)
