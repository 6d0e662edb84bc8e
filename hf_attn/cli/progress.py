"""Training's progress: a bar on a terminal, and plain lines in a pipe or a file."""

import sys
import time
from typing import Any, NoReturn

from tqdm import tqdm
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from hf_attn.cli.terminal import say
from hf_attn.parallel.ranks import from_all

BAR = "{percentage:3.0f}% |{bar}| step {n}/{total}{postfix}, {remaining} left"
SHOWN = ("reward_accuracy", "reward_margin", "grad_norm", "learning_rate")  # after the loss


class ProgressDisplay(TrainerCallback):
    def __init__(self) -> None:
        self.bar: tqdm[NoReturn] | None = None
        self.is_training = False

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object
    ) -> None:
        self.is_training, self.started, self.first = True, time.monotonic(), state.global_step
        if self.first:
            say(f"resuming after step {self.first} of {state.max_steps}")
        self.has_bar = from_all(sys.stdout.isatty() and not args.disable_tqdm)[0]
        if self.has_bar and state.is_world_process_zero:
            size = {"initial": state.global_step, "total": state.max_steps}
            self.bar = tqdm(file=sys.stdout, bar_format=BAR, dynamic_ncols=True, **size)

    def on_step_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object
    ) -> None:
        if self.has_bar and state.global_step == self.first + 1:
            control.should_log = True  # so that the bar has a loss from the start
        if self.bar is not None:
            self.bar.update()

    def on_log(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **named: Any
    ) -> None:
        logs, step = named["logs"], f"step {state.global_step}/{state.max_steps}"
        if self.is_training and "eval_loss" in logs:
            say(f"{step}: held-out loss {logs['eval_loss']:.4f}")
        if "loss" not in logs:
            return
        loss, speed = f"loss {logs['loss']:.4f}", f"{logs['tokens_per_second']:,.0f} tokens/s"
        if self.bar is not None:
            self.bar.set_postfix_str(f"{loss}, {speed}")
            return
        pace = (time.monotonic() - self.started) / (state.global_step - self.first)
        left = tqdm.format_interval(pace * (state.max_steps - state.global_step))
        more = (f"{name.replace('_', ' ')} {logs[name]:.3g}" for name in SHOWN if name in logs)
        say(f"{step}: {', '.join([loss, *more, speed])}, {left} left")

    def on_train_end(self, *_: object, **__: object) -> None:
        self.close()

    def close(self) -> None:
        self.is_training = False
        if self.bar is not None:
            self.bar.close()
