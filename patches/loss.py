"""The language model's forward: in training, logits only at targets, and never all at once.

The model's own forward still runs, asked for one position's logits, so its router loss and outputs
stay its own. The backbone leaves its hidden states on the call's `Job`, for our loss function.
"""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.loss.loss_utils import ForCausalLMLoss

from hf_attn.integration.keywords import GATHER_IDS
from hf_attn.loss.chunked import IGNORE_INDEX, Logits, summed_loss
from hf_attn.patches.family import Family, Settings

JOB = "hf_attn_loss"
NO_LOGITS = (
    "hf_attn.patch computes no logits when training with labels. To get them, call the model with "
    "return_logits=True, or use model.eval() or patch(model, fused_loss=False)."
)


class MissingLogits:
    """Stands where the logits would be, and tells whoever uses it how to get them."""

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(NO_LOGITS)

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise ValueError(NO_LOGITS)

    __getitem__ = __iter__ = __len__ = __array__ = __neg__ = _refuse
    __add__ = __sub__ = __mul__ = __truediv__ = __radd__ = __rsub__ = __rmul__ = _refuse
    __torch_function__: Any = classmethod(_refuse)  # type: ignore[arg-type]

    def __bool__(self) -> bool:
        return True

    def __repr__(self) -> str:
        return f"<{NO_LOGITS}>"


class Job:
    """One forward's loss. It travels with the call."""

    hidden: Tensor  # [B, T, width]

    def __init__(
        self, head: Any, logits: Logits, targets: Tensor, score: Callable[..., Tensor] = summed_loss
    ) -> None:
        self.head, self.logits, self.shape, self.score = head, logits, targets.shape, score
        self.targets = targets.flatten()
        self.total: Tensor | None = None
        self.gather_ids = None
        if not torch.compiler.is_compiling():  # A graph cannot have a size that depends on values.
            self.gather_ids = (self.targets != IGNORE_INDEX).nonzero().squeeze(1)

    def summed(self, head: Callable[[Tensor], Tensor], hidden: Tensor) -> Tensor:
        if hidden.shape[:2] != self.shape:
            raise ValueError(
                f"the labels have shape {tuple(self.shape)}, but the input has "
                f"{tuple(hidden.shape[:2])}. Give one label for each token."
            )
        hidden, targets = hidden.flatten(0, 1), self.targets
        if self.gather_ids is not None:
            # With no target, one ignored row: a tensor-parallel head cannot take none.
            rows = self.gather_ids if len(self.gather_ids) else self.gather_ids.new_zeros(1)
            hidden, targets = hidden.index_select(0, rows.to(hidden.device)), targets[rows]
        self.total = self.score(head, hidden, targets.to(hidden.device), self.logits)
        return self.total

    def loss(self, divisor: Tensor | int | None) -> Tensor:
        total = self.summed(self.head, self.hidden) if self.total is None else self.total
        if divisor is None:
            divisor = (self.targets != IGNORE_INDEX).sum()
        if isinstance(divisor, Tensor):
            divisor = divisor.to(total.device)
            return total / divisor.masked_fill(divisor == 0, 1)
        return total / (divisor or 1)


def forward(model: Any, original: Callable[..., Any], settings: Settings, /, **kwargs: Any) -> Any:
    wants_logits = kwargs.pop("return_logits", None)
    wants_logits = not model.training if wants_logits is None else wants_logits
    wants_logits = wants_logits or not _is_zero(kwargs.get("logits_to_keep", 0))
    if kwargs.get("labels") is None:
        return original(**kwargs)
    drop_targets_of_padding(kwargs)
    fused = settings.fused_loss and model.loss_function is loss_function
    if settings.family is None or wants_logits or not fused or "ignore_index" in kwargs:
        return original(**kwargs)
    logits = logits_of(model.config, settings.family)
    job = Job(model.get_output_embeddings(), logits, shifted(kwargs))
    as_dict = wants_dict(model.config, kwargs)
    kwargs = {**kwargs, JOB: job, GATHER_IDS: job.gather_ids, "return_dict": True}
    if hasattr(job.head, "unshard"):
        with summing_inside(job.head, job):
            output = original(**kwargs)
    else:
        output = original(**{**kwargs, "logits_to_keep": 1})
    output.logits = MissingLogits()
    return output if as_dict else output.to_tuple()


@contextmanager
def summing_inside(head: Any, job: Job) -> Iterator[None]:
    """For a head that FSDP wraps, whose weights are whole only in the model's own call of it."""
    own = vars(head).get("forward")
    head.forward = partial(job.summed, head.forward)
    try:
        yield
    finally:
        del head.forward
        if own is not None:
            head.forward = own


def loss_function(*args: Any, **kwargs: Any) -> Any:
    """Takes the place of transformers' causal loss, and is the same without a `Job`."""
    if (job := kwargs.get(JOB)) is None:
        return ForCausalLMLoss(*args, **kwargs)
    return job.loss(kwargs.get("num_items_in_batch"))


def wants_dict(config: Any, kwargs: dict[str, Any]) -> bool:
    return bool(config.return_dict if kwargs.get("return_dict") is None else kwargs["return_dict"])


def _is_zero(value: Any) -> bool:
    return isinstance(value, int) and value == 0


def shifted(kwargs: dict[str, Any]) -> Tensor:
    """For each position, the label that it predicts."""
    given: Tensor | None = kwargs.get("shift_labels")
    return F.pad(kwargs["labels"][..., 1:], (0, 1), value=IGNORE_INDEX) if given is None else given


def logits_of(config: Any, family: Family) -> Logits:
    def setting(name: str | None) -> Any:
        return None if name is None else getattr(config, name)

    scale = (setting(family.logit_scale) or 1.0) / (setting(family.logit_divisor) or 1.0)
    return Logits(vocabulary=config.vocab_size, scale=scale, softcap=setting(family.logit_softcap))


def drop_targets_of_padding(kwargs: dict[str, Any]) -> None:
    """A padded position has no output to predict from, as a sample alone has no such position."""
    mask, ahead = kwargs.get("attention_mask"), kwargs.get("shift_labels") is not None
    name = "shift_labels" if ahead else "labels"
    if not isinstance(mask, Tensor) or mask.shape != kwargs[name].shape:
        return
    padded = (mask == 0).to(kwargs[name].device)
    stray = (padded if ahead else F.pad(padded[..., :-1], (1, 0))) & (kwargs[name] != IGNORE_INDEX)
    if not torch.compiler.is_compiling() and stray.any():
        warnings.warn(
            "Some labels would be predicted from padding, and hf_attn leaves them out of the loss. "
            "Set the labels of padding, and of the first token after it, to -100.",
            stacklevel=1,
        )
    kwargs[name] = kwargs[name].masked_fill(stray, IGNORE_INDEX)
