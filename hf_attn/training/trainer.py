"""`PackedTrainer`. `_run_epoch` shows a step from start to end."""

import math
import sys
import time
from contextlib import ExitStack, closing
from dataclasses import asdict, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import TorchDynamoPlugin
from accelerate.utils.memory import clear_device_cache
from torch import Tensor, nn
from torch.optim.lr_scheduler import ReduceLROnPlateau
from transformers import PreTrainedModel, Trainer
from transformers.optimization import GreedyLR
from transformers.trainer_utils import EvalLoopOutput, SaveStrategy, TrainOutput

from hf_attn.attention.selection import agree_on_kernels
from hf_attn.errors import InputError
from hf_attn.models.parts import model_parts, uses_experts_interface
from hf_attn.parallel.ranks import Ranks, from_all, is_sharded, tensor_parallel_size
from hf_attn.patches.apply import patched
from hf_attn.patches.fused_loss import has_known_forward
from hf_attn.training import checkpoints, evaluation, expert_parallel, finite, refusals
from hf_attn.training.arguments import PackedTrainingArguments
from hf_attn.training.compile import compiles_by_layer, compiling_if_asked
from hf_attn.training.dataset import IndexedData, Rows
from hf_attn.training.memory import MemoryFitter
from hf_attn.training.metrics import Meter
from hf_attn.training.micro_batch import MicroBatch
from hf_attn.training.objectives.base import Loss, Objective
from hf_attn.training.objectives.tokens import NextToken, TokenLoss, TokenLossFunction
from hf_attn.training.step import Step
from hf_attn.training.step_source import StepSource


class PackedTrainer(Trainer):
    """A `Trainer` that packs its samples. For a given step size, the ranks change no result.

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
        objective: For hf_attn's own commands, as are `meter` and `stop_requested`.
    """

    args: PackedTrainingArguments
    model: Any
    optimizer: Any
    lr_scheduler: Any

    def __init__(
        self,
        model: nn.Module | None = None,
        args: PackedTrainingArguments | None = None,
        data_collator: object = None,
        *others: Any,
        token_loss: TokenLossFunction | None = None,
        objective: Objective | None = None,
        **named: Any,
    ) -> None:
        args = PackedTrainingArguments("tmp_trainer") if args is None else args
        refusals.check_arguments(args, model, data_collator)
        if token_loss is not None and objective is not None:
            raise InputError("give token_loss or objective, and not both")
        if args.expert_parallel > 1:
            expert_parallel.distribute(refusals.shardable(model, named), args)
        args.average_tokens_across_devices = False  # A step weighs its ranks' losses itself.
        with ExitStack() as afterwards:
            # Trainer refuses to save a sharded model's optimizer, which we can.
            afterwards.callback(setattr, args, "save_strategy", args.save_strategy)
            if getattr(model, "is_distributed_loading_by_transformers", False):
                args.save_strategy = SaveStrategy.NO
            # It also switches the model's cache off for good.
            config: Any = getattr(model, "config", None)
            if hasattr(config, "use_cache"):
                afterwards.callback(setattr, config, "use_cache", config.use_cache)
            super().__init__(model, args, None, *others, **named)
        if self.label_smoother is not None:
            # Trainer shifts the labels only for class names that it knows, which FSDP's are not.
            vars(self)["label_smoother"] = partial(self.label_smoother, shift_labels=True)

        if token_loss is not None:
            objective = TokenLoss(token_loss, args.keep_columns or ())
        self._objective = objective or NextToken()
        if isinstance(self._objective, NextToken):
            self._objective.compute_loss = self.compute_loss
        self._losses_on_logits = refusals.losses_on_logits(self)
        refusals.check_one_loss(args, self._losses_on_logits, self._objective)
        self._objective.prepare(self.model, args)
        tp_size = tensor_parallel_size(self.model, self.accelerator)
        self._ranks = Ranks(self.accelerator.num_processes, tp_size)
        agree_on_kernels(args.device)
        self._is_untrained = True  # Its weights are those that a reference model would have.
        self.meter = Meter(self.accelerator)
        self.stop_requested = False  # Set it on any rank, and all save a checkpoint and stop.

    # Training

    def train(
        self, resume_from_checkpoint: str | Path | bool | None = None, *others: Any, **named: Any
    ) -> TrainOutput:
        """`resume_from_checkpoint` is a checkpoint, a run's folder, or True for `output_dir`."""
        checkpoint = None
        if resume_from_checkpoint:
            given = (
                self.args.output_dir if resume_from_checkpoint is True else resume_from_checkpoint
            )
            checkpoint = str(checkpoints.resolve(Path(str(given))))
            if len(set(from_all(Path(checkpoint).name))) > 1:
                raise InputError("the nodes found different checkpoints: name one that all have")
        try:
            output: TrainOutput = super().train(checkpoint, *others, **named)
        finally:
            self.is_in_train = False
        finite.check_weights(self.state.global_step, self.model, self.accelerator)
        return output

    def _inner_training_loop(self, *given: Any, **named: Any) -> Any:
        """Trainer's loop over the epochs, now that `model_init` has run and weights are loaded."""
        checkpoint = named["resume_from_checkpoint"] and Path(named["resume_from_checkpoint"])
        self._objective.prepare(self.model, self.args)
        if checkpoint and self._objective.reference is not None:
            self._objective.reference.load(checkpoint)
        self._is_untrained = not checkpoint and (self._is_untrained or self.model_init is not None)
        self._started, self._has_checkpoint = time.time(), bool(checkpoint)
        self.meter = Meter(self.accelerator)
        with patched(self.model):
            self._steps = self._training_steps(checkpoint)
            with MemoryFitter(self._steps) as self._fitter, compiling_if_asked(self):
                self._fitter.fit()
                try:
                    return super()._inner_training_loop(*given, **named)
                except finite.NonFiniteStep as error:
                    self._save_last_good_step(error.before)
                    raise

    def _run_epoch(  # type: ignore[override]
        self,
        *,
        model: nn.Module,
        epoch: int,
        steps_in_epoch: int,
        epochs_trained: int,
        resume_from_checkpoint: str | None,
        trial: Any,
        ignore_keys_for_eval: list[str] | None,
        start_time: float,
        **_: object,
    ) -> None:
        """Each step in turn: plan it, run its passes, check, update, log."""
        args, state, callbacks = self.args, self.state, self.callback_handler
        first = 0
        if epoch == epochs_trained:
            self._before_first_step(resume_from_checkpoint)
            first = 0 if args.ignore_data_skip else state.global_step % steps_in_epoch
        guard = finite.FiniteGuard(self.accelerator, self.optimizer)
        norm = rate = None

        def log_evaluate_and_save() -> None:
            control = self.control
            if control.should_log or control.should_save or control.should_evaluate:
                guard.check()
            self._maybe_log_save_evaluate(
                self._tr_loss, norm, model, trial, epoch, ignore_keys_for_eval, start_time, rate
            )
            self._save_if_best(model, trial)

        for number in range(first, steps_in_epoch):
            if state.global_step >= state.max_steps:  # A finished run has been resumed.
                self.control.should_training_stop = True
            if self.control.should_epoch_stop or self.control.should_training_stop:
                break
            started = time.perf_counter()
            step = self._steps.next_step(stop_requested=self.stop_requested)
            self.control = callbacks.on_step_begin(args, state, self.control)

            self._pass_losses: list[finite.PassLoss] = []
            loss = self.training_step(model, step, None)

            clipped = self._clip_grad_norm(model) if args.max_grad_norm > 0 else None
            norm = self._get_grad_norm(model, grad_norm=clipped)
            guard.before_update(loss, norm, self._pass_losses, self._progress())

            self.control = callbacks.on_pre_optimizer_step(args, state, self.control)
            self.optimizer.step()
            self.control = callbacks.on_optimizer_step(args, state, self.control)
            rate = self._get_learning_rate()
            follows_metric = isinstance(self.lr_scheduler, ReduceLROnPlateau | GreedyLR)
            if not (follows_metric or self.accelerator.optimizer_step_was_skipped):
                self.lr_scheduler.step()
            model.zero_grad()

            self._count_step(step, loss, time.perf_counter() - started)
            state.epoch = epoch + (number + 1) / steps_in_epoch
            self.control = callbacks.on_step_end(args, state, self.control)
            if step.stop_requested or (self.stop_requested and args.world_size == 1):
                self.control.should_save = self.control.should_training_stop = True
            log_evaluate_and_save()

        guard.check()
        self.control = callbacks.on_epoch_end(args, state, self.control)
        log_evaluate_and_save()
        # Trainer reports what has not been logged by the end as this rank's alone.
        self._tr_loss.copy_(self.accelerator.reduce(self._tr_loss, "mean"))

    def training_step(self, model: nn.Module, inputs: Any, *_: object, **__: object) -> Tensor:
        """Run the passes of a whole `Step`. The mean of the ranks' results is the step's loss."""

        def run_passes(step: Step) -> list[tuple[MicroBatch, Loss]]:
            losses = []
            with closing(step.loss_passes(model)) as passes:
                for batch in passes:
                    loss = self._loss(model, batch)
                    self.accelerator.backward(total := loss.total * step.loss_scale)
                    total = total.detach().to(self.args.device, torch.float32)
                    sums = {name: value.detach() for name, value in loss.metric_sums.items()}
                    losses.append((step.running, Loss(total, sums)))
            return losses

        model.train()
        getattr(self.optimizer, "train", lambda: None)()  # Schedule-free optimizers have modes.
        step, losses = self._fitter.retrying(run_passes, inputs)
        inputs.work = step.work  # which has changed if memory ran out
        self.meter.add_metrics([loss.metric_sums for _, loss in losses], step.loss_count)
        if step.expert_load is not None and (load := step.expert_load.busiest) is not None:
            self.meter.add_metrics([{"busiest_expert": load / step.loss_scale}], loss_count=0)
        self._pass_losses = [
            finite.PassLoss([sample.where for sample in batch.samples], loss.total)
            for batch, loss in losses
        ]
        return torch.stack([loss.total for _, loss in losses]).sum()

    def _loss(self, model: nn.Module, batch: MicroBatch) -> Loss:
        """One pass's forward. Code of the user's gets logits, and must pass the boundaries on."""
        with self.compute_loss_context_manager(), ExitStack() as hooks:
            if is_own := refusals.OWN_METHOD in self._losses_on_logits:
                ask = self.model.register_forward_pre_hook(_ask_for_logits, with_kwargs=True)
                hooks.enter_context(ask)
            if is_own or not has_known_forward(model_parts(self.model)[0]):
                hooks.enter_context(refusals.requiring_boundaries(self.model, batch.inputs))
            loss = self._objective.loss(model, batch)
        if batch.samples or batch.plan.examples:
            return loss
        # An idle pass counts for nothing, but other ranks wait for its backward.
        sums = {name: 0 * value for name, value in loss.metric_sums.items()}
        return loss._replace(total=0 * loss.total, metric_sums=sums)

    def _before_first_step(self, checkpoint: str | None) -> None:
        self.state.compute_steps(self.args, self.state.max_steps)  # in place of the checkpoint's
        self._load_rng_state(checkpoint)
        held_out = self.eval_dataset
        others = held_out.values() if isinstance(held_out, dict) else [held_out]
        for dataset in (self.train_dataset, *others):
            if dataset is not None and self._must_precompute_reference():
                evaluation.precompute_reference_logprobs(self, self._steps_in_order(dataset))

    def _count_step(self, step: Step, loss: Tensor, seconds: float) -> None:
        self._steps.mark_done(step)
        self._is_untrained = False
        self._tr_loss += loss
        self.meter.add_step(step.work, seconds)
        computed = step.work[self._ranks.index].computed
        self.current_flos += 6 * computed * self._parameters // self._ranks.tp_size
        self.state.num_input_tokens_seen += sum(step.metadata.tokens)
        self.state.global_step += 1
        every = self.args.torch_empty_cache_steps
        if every and self.state.global_step % every == 0:
            clear_device_cache()

    @cached_property
    def _parameters(self) -> int:
        return int(self.model.num_parameters(exclude_embeddings=True))

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        finished = "train_runtime" in logs
        if self.is_in_train and (finished or "loss" in logs):
            logs |= self.meter.read_speed(whole_run=finished)
            if means := self.meter.read_metrics(self._ranks.count):
                logs |= self._objective.report(means)
            if finished or not any("loss" in earlier for earlier in self.state.log_history):
                logs |= self._steps.data.shares()
            if not self.args.share_prefixes:
                logs.pop("shared_tokens", None)
        if self.is_in_train and finished:
            logs["train_samples_per_second"] = self.meter.run.samples / logs["train_runtime"]
            logs |= {name: n for name, n in asdict(self._steps.data.counts).items() if n}
        super().log(logs, start_time)

    # Data. Where Trainer expects a DataLoader of batches, it gets a source of steps.

    def get_train_dataloader(self) -> StepSource:  # type: ignore[override]
        if self.is_in_train:
            return self._steps
        with patched(self.model):
            return self._training_steps(None)

    def get_eval_dataloader(self, eval_dataset: str | Rows | None = None) -> StepSource:  # type: ignore[override]
        if isinstance(eval_dataset, str) and isinstance(self.eval_dataset, dict):
            return self._steps_in_order(self.eval_dataset[eval_dataset])
        dataset = self.eval_dataset if eval_dataset is None else eval_dataset
        if dataset is None:
            raise InputError("evaluation needs an eval_dataset")
        return self._steps_in_order(dataset)

    def get_test_dataloader(self, test_dataset: Rows) -> StepSource:  # type: ignore[override]
        return self._steps_in_order(test_dataset, predicting=True)

    def set_initial_training_values(
        self, args: Any, dataloader: Any
    ) -> tuple[int, int, int, int, int, int, int]:
        """Trainer's counts. Each of the source's steps is an update, with its own accumulation."""
        batch = args.samples_per_rank * self._ranks.count
        if not isinstance(dataloader.data, IndexedData):  # A stream is one endless epoch.
            if args.max_steps < 1:
                raise InputError("a stream has no length, so set max_steps")
            steps, samples = args.max_steps, args.max_steps * batch
            return sys.maxsize, steps, samples, samples, batch, steps, steps
        per_epoch, examples = len(dataloader), len(dataloader.data.lengths)
        steps = (
            args.max_steps if args.max_steps > 0 else math.ceil(args.num_train_epochs * per_epoch)
        )
        epochs, samples = math.ceil(steps / per_epoch), examples * steps // per_epoch
        return epochs, per_epoch, examples, samples, batch, per_epoch, steps

    def _training_steps(self, checkpoint: Path | None) -> StepSource:
        if self.train_dataset is None:
            raise InputError("training needs a train_dataset")
        options, state = self.args.packing_options(self._ranks.count), None
        if checkpoint and not self.args.ignore_data_skip:
            if (state := checkpoints.read_state(checkpoint)) is None:
                raise InputError(
                    f"cannot resume: {checkpoint} does not say which samples come next, as another "
                    "trainer wrote it. Set ignore_data_skip=True to start the data anew."
                )
            # A step keeps its samples on another number of ranks.
            if (
                state["samples_per_rank"] == self.args.samples_per_rank
                and state["samples_per_step"]
            ):
                options = replace(options, samples_per_step=state["samples_per_step"])
        steps = StepSource(
            self.train_dataset, self.model, self.accelerator, options, self._objective
        )
        if self._losses_on_logits:
            steps.keep_logits()
        # Counting takes hooks, which would break a compiled graph.
        parts = list(self.model.modules())
        is_compiled = any(x._compiled_call_impl or hasattr(x, "_orig_mod") for x in parts)
        if not (is_compiled or self.args.torch_compile):
            steps.counts_experts |= any(map(uses_experts_interface, parts))
        if state is not None:
            steps.load_state_dict(state)
        return steps

    def _steps_in_order(self, dataset: Rows, *, predicting: bool = False) -> StepSource:
        given = dataset, self.model, self.accelerator, self.args.packing_options(), self._objective
        with patched(self.model):
            return StepSource(*given, evaluating=True, predicting=predicting)

    # Evaluation

    def evaluation_loop(
        self,
        dataloader: Any,
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> EvalLoopOutput:
        loss_only = prediction_loss_only
        loss_only = self.args.prediction_loss_only if loss_only is None else loss_only
        if self._losses_on_logits or not loss_only:
            dataloader.keep_logits()
        if self._must_precompute_reference():
            evaluation.precompute_reference_logprobs(self, dataloader)
        extra = {"return_logits": refusals.OWN_METHOD in self._losses_on_logits or not loss_only}
        # The router loss belongs to a step of training, and not to a sample.
        if getattr(self.model.config.get_text_config(), "output_router_logits", False):
            extra["output_router_logits"] = False

        def forward(batch: MicroBatch) -> Loss:
            loss = self._loss(self.model, replace(batch, inputs=batch.inputs | extra))
            if loss_only or loss.logits is not None:
                return loss
            return loss._replace(logits=self.model(**batch.inputs, return_logits=True).logits)

        self.callback_handler.eval_dataloader = dataloader
        prefix = f"{metric_key_prefix}_"
        predictions = evaluation.Predictions(self, prefix, must_keep=description == "Prediction")
        output = evaluation.evaluate(self, dataloader, forward, None if loss_only else predictions)
        metrics = {prefix + name: value for name, value in (output.metrics or {}).items()}
        return output._replace(metrics=metrics)

    def _must_precompute_reference(self) -> bool:
        reference = self._objective.reference
        return reference is not None and reference.is_precomputed and self._is_untrained

    # Checkpoints. Trainer has no public hook for these.

    def _progress(self) -> finite.Progress:
        return finite.Progress(
            global_step=self.state.global_step,
            epoch=self.state.epoch,
            place=self._steps.place,
            schedule=self.lr_scheduler.state_dict(),
            rates=[group["lr"] for group in self.optimizer.param_groups],
        )

    def _save_last_good_step(self, before: finite.Progress) -> None:
        """The weights have not changed since `before`, but the counters may have run on."""
        self.model.zero_grad()
        self.state.global_step, self.state.epoch = before.global_step, before.epoch
        self._steps.place = before.place
        self.lr_scheduler.load_state_dict(before.schedule)
        for group, rate in zip(self.optimizer.param_groups, before.rates, strict=True):
            group["lr"] = rate
        # An earlier checkpoint is likelier to be healthy, and a new one could rotate it away.
        unsaved = before.global_step and not self._has_checkpoint
        if unsaved and self.args.save_strategy != SaveStrategy.NO:
            self._save_checkpoint(self.model_wrapped, self._trial)

    def _save_if_best(self, model: nn.Module, trial: Any) -> None:
        """Trainer can only return to a best step that was also due for a checkpoint."""
        state = self.state
        is_best = self.args.load_best_model_at_end and state.best_global_step == state.global_step
        if is_best and not str(state.best_model_checkpoint).endswith(f"-{state.global_step}"):
            self._save_checkpoint(model, trial)
            self.control = self.callback_handler.on_save(self.args, state, self.control)

    def _save_checkpoint(self, model: nn.Module, trial: Any) -> None:
        finite.check_weights(self.state.global_step, self.model, self.accelerator)
        if self.args.should_save:
            folder = Path(self._get_output_dir(trial), f"checkpoint-{self.state.global_step}")
            state = self._steps.state_dict() | {
                "samples_per_rank": self.args.samples_per_rank,
                "run_started": self._started,
                "sharded": is_sharded(self.model),
                "optimized": checkpoints.optimized_names(self.model, self.optimizer),
            }
            checkpoints.begin(folder, state, only_model=self.args.save_only_model)
            if self._objective.reference is not None:
                self._objective.reference.save(folder)
        super()._save_checkpoint(model, trial)
        self._has_checkpoint = True

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        super().save_model(output_dir, _internal_call)
        args, folder = self.args, Path(str(output_dir or self.args.output_dir))
        on_each_node = args.save_on_each_node and args.world_size > 1
        if on_each_node and isinstance(self.model, PreTrainedModel):
            checkpoints.copy_model_to_each_node(folder, saves=args.should_save)
        if args.should_save:
            checkpoints.make_adapter_loadable(folder, model_parts(self.model)[0].config.model_type)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        folder = Path(output_dir) if self.args.should_save else None
        checkpoints.save_optimizer_and_scheduler(self.optimizer, self.lr_scheduler, folder)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        folder = Path(str(checkpoint))
        checkpoints.load_optimizer_and_scheduler(
            self.model, self.optimizer, self.lr_scheduler, folder
        )

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        if not checkpoints.load_converted_weights(self.model, Path(resume_from_checkpoint)):
            super()._load_from_checkpoint(resume_from_checkpoint, model)

    def _load_best_model(self) -> None:
        self.accelerator.wait_for_everyone()
        best = Path(str(self.state.best_model_checkpoint))
        if not checkpoints.load_converted_weights(self.model, best):
            super()._load_best_model()

    def _build_accelerator_args(self, **kwargs: object) -> dict[str, Any]:
        arguments = super()._build_accelerator_args(**kwargs)
        if getattr(self.model, "is_distributed_loading_by_transformers", False):
            # It would only steer accelerate's data loader, and accelerate refuses it on CPUs.
            arguments.pop("parallelism_config", None)
        if compiles_by_layer(self.args):
            arguments["dynamo_plugin"] = TorchDynamoPlugin(backend="no")
        # A step sees to unused weights itself, which also works under reentrant checkpointing.
        ddp = arguments["kwargs_handlers"][0]
        ddp.find_unused_parameters = bool(self.args.ddp_find_unused_parameters)
        return arguments


def _ask_for_logits(_: nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    return args, {"return_logits": True, **kwargs}
