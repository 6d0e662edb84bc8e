"""The part of `PackedTrainer` that runs steps without training on them: set-up and evaluation."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset
from transformers import Trainer
from transformers.trainer_utils import EvalLoopOutput, SaveStrategy

from hf_attn.errors import InputError
from hf_attn.models.parts import model_parts
from hf_attn.packing.planner import StepSize
from hf_attn.parallel.ranks import Ranks, tensor_parallel_size
from hf_attn.patches.apply import patched
from hf_attn.patches.loss import has_known_forward
from hf_attn.training import evaluation, guards
from hf_attn.training.arguments import PackedTrainingArguments
from hf_attn.training.batches import MicroBatch
from hf_attn.training.compiling import compiles_by_layer, compiling_if_asked
from hf_attn.training.fitting import in_smaller_forwards, is_out_of_memory
from hf_attn.training.loader import PackedLoader
from hf_attn.training.objective import Loss, Objective
from hf_attn.training.resumable import ResumableTrainer
from hf_attn.training.sources import Rows, StreamedData
from hf_attn.training.step import Step

# What Trainer would do with these, we have done already.
TAKEN_OVER = {
    "gradient_accumulation_steps": 1,
    "include_num_input_tokens_seen": "no",
    "average_tokens_across_devices": False,
    "logging_nan_inf_filter": False,
}
FORWARDS_PER_EVAL_STEP = 4


class StepTrainer(ResumableTrainer):
    """A `Trainer` whose data loaders yield a `Step` where Trainer expects a batch."""

    args: PackedTrainingArguments

    def __init__(
        self,
        model: nn.Module | None,
        args: PackedTrainingArguments,
        *others: Any,
        objective: Objective,
        **named: Any,
    ) -> None:
        guards.check_arguments(args, model, others[0] if others else named.get("data_collator"))
        config = getattr(model, "config", None)
        # Trainer refuses to save a sharded model's optimizer, and switches the cache off for good.
        during: dict[str, object] = {}
        if guards.is_distributed(model):
            during["save_strategy"] = SaveStrategy.NO
        if args.ddp_find_unused_parameters is None and model is not None:
            during["ddp_find_unused_parameters"] = guards.may_leave_weights_unused(model, args)
        if compiles_by_layer(args):
            during["torch_compile_backend"] = None
        kept = {"use_cache": config.use_cache} if config and hasattr(config, "use_cache") else {}
        with temporarily(args, during), temporarily(config, kept):
            super().__init__(model, args, *others, **named)
        tp_size = tensor_parallel_size(self.model, self.accelerator)
        self._ranks = Ranks(self.accelerator.num_processes, tp_size)
        self._given: dict[str, Any] = {}  # the user's values of TAKEN_OVER, while ours are in force
        self._updated = False  # whether the weights have left their starting values
        self._own_loss = type(self).compute_loss is not Trainer.compute_loss
        guards.check_one_loss(self, objective)
        self._objective = objective
        objective.prepare(self)
        if (smoother := self.label_smoother) is not None:
            # Trainer shifts the labels only for class names that it knows, which FSDP's are not.
            vars(self)["label_smoother"] = lambda *given, **named: smoother(
                *given, **named | {"shift_labels": True}
            )

    def _inner_training_loop(self, *args: Any, **kwargs: Any) -> Any:
        with compiling_if_asked(self):
            return super()._inner_training_loop(*args, **kwargs)

    def get_eval_dataloader(self, eval_dataset: str | Rows | None = None) -> DataLoader[Step]:
        if isinstance(eval_dataset, str) and isinstance(self.eval_dataset, dict):
            return self._in_order(self.eval_dataset[eval_dataset])
        dataset = self.eval_dataset if eval_dataset is None else eval_dataset
        if dataset is None:
            raise InputError("evaluation needs an eval_dataset")
        return self._in_order(dataset)

    def get_test_dataloader(self, test_dataset: Rows) -> DataLoader[Step]:
        return self._in_order(test_dataset, keep_all=True)

    def evaluation_loop(
        self,
        dataloader: DataLoader[Step],
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> EvalLoopOutput:
        loss_only = prediction_loss_only
        loss_only = self.args.prediction_loss_only if loss_only is None else loss_only
        predictions = evaluation.Predictions(self, must_keep=description == "Prediction")
        extra = {"return_logits": self._own_loss or not loss_only}
        # The router's balance belongs to a forward, not to a sample: it would move with the layout.
        if getattr(self.model.config.get_text_config(), "output_router_logits", False):
            extra["output_router_logits"] = False

        def forward(batch: MicroBatch) -> Loss:
            loss = self._loss(self.model, replace(batch, inputs=batch.inputs | extra))
            if loss_only or loss.logits is not None:
                return loss
            return loss._replace(logits=self.model(**batch.inputs, return_logits=True).logits)

        self.callback_handler.eval_dataloader = dataloader
        loader_of(dataloader)._builder.division.all_logits |= not loss_only
        with self._evaluating():
            self._show_to_objective(dataloader)
            output = evaluation.evaluate(
                self,
                self._objective,
                loader_of(dataloader),
                forward,
                None if loss_only else predictions,
            )
        prefix = f"{metric_key_prefix}_"
        metrics = {prefix + k.removeprefix(prefix): v for k, v in (output.metrics or {}).items()}
        return output._replace(metrics=metrics)

    def _open(self, dataset: Rows, packing: dict[str, Any], **purpose: bool) -> PackedLoader:
        """`purpose` holds settings of the `RowReader`."""
        reading = {"objective": self._objective, **purpose}
        with patched(self.model):
            loader = PackedLoader(
                dataset, self.model, self.accelerator, **packing, _purpose=reading
            )
        loader._builder.division.all_logits = bool(guards.losses_on_logits(self))
        return loader

    def _in_order(self, dataset: Rows, **purpose: bool) -> DataLoader[Step]:
        packing = self.args._packing() | {"seed": None, "group_column": None, "tokens_per_step": 1}
        loader = self._open(dataset, packing, evaluating=True, **purpose)
        tokens = FORWARDS_PER_EVAL_STEP * self._ranks.count * loader._max_tokens
        loader._size = StepSize(tokens=tokens, samples=0)
        loader._seek(0)
        return as_dataloader(loader)

    def _loss(self, model: nn.Module, batch: MicroBatch) -> Loss:
        with self.compute_loss_context_manager(), ExitStack() as checks:
            if self._own_loss:
                checks.enter_context(guards.asking_for_logits(self.model))
            if self._own_loss or not has_known_forward(model_parts(self.model)[0]):
                checks.enter_context(guards.keeping_boundaries(self.model, batch.inputs))
            return self._objective.loss(self, model, batch)

    def _show_to_objective(self, dataset: Rows) -> None:
        """Let it run the starting weights over a data set, in smaller forwards if need be."""
        if self._updated or not self._objective.reads_beforehand:
            return
        loader = loader_of(dataset if isinstance(dataset, DataLoader) else self._in_order(dataset))
        if isinstance(loader._data, StreamedData):
            raise InputError(
                f"{type(self._objective).__name__} must read all the data beforehand, so it "
                "cannot take a stream. Give a data set."
            )
        with self._evaluating():
            for step in loader:
                while not self._show_step(step):
                    step = in_smaller_forwards(step, loader)

    def _show_step(self, step: Step) -> bool:
        """False if it ran out of memory."""
        try:
            batches = map(step._on_device, step._micro_batches)
            self._objective.before_first_update(self.model, batches)
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            return False
        return True

    @contextmanager
    def _evaluating(self) -> Iterator[None]:
        args, was_training = self.args, self.model.training
        if self.is_fsdp_enabled and not self.accelerator._models:
            raise InputError("accelerate's FSDP shards in train(): use eval_on_start=True")
        if not self.is_in_train and (args.fp16_full_eval or args.bf16_full_eval):
            self.model.to(args.device, torch.float16 if args.fp16_full_eval else torch.bfloat16)
        self.model.eval()
        getattr(self.optimizer, "eval", lambda: None)()  # Schedule-free optimizers have modes.
        with patched(self.model), self._taking_over(), self.accelerator.autocast(), torch.no_grad():
            yield
        self.model.train(was_training)

    @contextmanager
    def _taking_over(self) -> Iterator[None]:
        given = self._given or {name: getattr(self.args, name) for name in TAKEN_OVER}
        with temporarily(self, {"_given": given}), temporarily(self.args, TAKEN_OVER):
            yield


class _Steps(IterableDataset[Step]):
    def __init__(self, loader: PackedLoader) -> None:
        self.loader = loader

    def __iter__(self) -> Iterator[Step]:
        return iter(self.loader)

    def __len__(self) -> int:
        return len(self.loader)


def as_dataloader(loader: PackedLoader) -> DataLoader[Step]:
    """Trainer wants a real one. With its own generator, it leaves dropout's random stream alone."""
    return DataLoader(_Steps(loader), batch_size=None, generator=torch.Generator())


def loader_of(dataloader: DataLoader[Step]) -> PackedLoader:
    assert isinstance(dataloader.dataset, _Steps)
    return dataloader.dataset.loader


@contextmanager
def temporarily(owner: object, values: Mapping[str, object]) -> Iterator[None]:
    """Set attributes, and restore them afterwards."""
    before = {name: getattr(owner, name) for name in values}
    try:
        for name, value in values.items():
            setattr(owner, name, value)
        yield
    finally:
        for name, value in before.items():
            setattr(owner, name, value)
