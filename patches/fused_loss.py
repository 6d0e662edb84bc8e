"""The language model's forward: in training, logits only at the targets, and never all at once.

The model's own forward still runs, without labels and for one position's logits, so its outputs
stay its own. A `TargetScorer` gets the hidden states from the backbone's exit. If anything may
change them after that, it takes them as they go into the head.
"""

import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedModel

from hf_attn.errors import InputError
from hf_attn.integration.entry import patch_options, state_of
from hf_attn.integration.guards import Unavailable
from hf_attn.integration.layout import CONTEXT, Arguments, KnownTargets, request_in
from hf_attn.loss.chunked import IGNORE_INDEX, Head, Logits, summed_loss
from hf_attn.models.capabilities import backbone_capabilities, why_own_loss
from hf_attn.models.families import family_of
from hf_attn.models.parts import is_stock
from hf_attn.patches import last_layer
from hf_attn.patches.forwards import (
    forward_of,
    has_foreign_forward,
    has_foreign_hooks,
    origin,
    runs_stock_forward,
)

NO_LOGITS = (
    "hf_attn.patch computes no logits when training with labels. To get them, call the model with "
    "return_logits=True, or use model.eval() or patch(model, fused_loss=False)."
)


class TargetScorer:
    """The loss of one forward pass, computed from its last hidden states at the targets alone.

    Attributes:
        targets: The label that each flattened position predicts.
        gather_ids: The positions that have one. None where finding them would break a graph.
        result: What `score` gave for those positions.
    """

    def __init__(
        self, model: PreTrainedModel, arguments: Arguments, score: Callable[..., Tensor]
    ) -> None:
        targets = shifted_labels(arguments)
        self.head: nn.Module = model.get_output_embeddings()
        self.from_backbone = _reaches_head_unchanged(model)
        self.logits, self.score = _logits_of(model), score
        self.shape, self.targets = targets.shape, targets.flatten()
        self.known = _known_targets(arguments, self.targets)
        self.gather_ids = None if self.known is None else self.known.positions
        self.result: Tensor | None = None
        self._last_layer = None
        backbone = state_of(model).backbones[0]
        if self.gather_ids is not None and self.from_backbone and patch_options(backbone):
            share = len(self.gather_ids) / max(1, len(self.targets))
            self._last_layer = last_layer.prepared(backbone, share)

    @contextmanager
    def scoring(self, arguments: Arguments) -> Iterator[Arguments]:
        """The arguments for a call of the model that leaves the loss in `result`."""
        request = request_in(arguments).replace(targets=self.known, last_layer=self._last_layer)
        own = {name: value for name, value in arguments.items() if "labels" not in name}
        own |= {CONTEXT: request, "return_dict": True}
        if hasattr(self.head, "unshard"):
            with self._in_place_of_head():
                yield own
        elif self.from_backbone:
            yield own | {CONTEXT: request.replace(score=self._from_backbone), "logits_to_keep": 1}
        else:
            hook = partial(self._before_head, threading.get_ident())
            with self.head.register_forward_pre_hook(hook, prepend=True) as self.handle:
                yield own

    @contextmanager
    def _in_place_of_head(self) -> Iterator[None]:
        """For a head that FSDP wraps, whose weights are whole only in the model's call of it."""
        before = vars(self.head).get("forward")
        vars(self.head)["forward"] = partial(self._through, self.head.forward)
        try:
            yield
        finally:
            del vars(self.head)["forward"]
            if before is not None:
                vars(self.head)["forward"] = before

    def take_result(self) -> Tensor:
        """Checkpointed layers keep this scorer, so a result left here would keep its own graph."""
        result, self.result = self.result, None
        assert result is not None
        return result

    def _from_backbone(self, hidden: Tensor, tokens: Tensor | None) -> None:
        self._through(self.head, hidden, tokens)

    @torch.compiler.disable
    def _before_head(self, thread: int, head: nn.Module, args: tuple[Tensor]) -> Tensor | None:
        """Score the head's input, and leave the model one position of it."""
        if threading.get_ident() != thread:
            return None
        self.handle.remove()
        self._through(head, args[0])
        return args[0][:, -1:]

    def _through(self, head: Head, hidden: Tensor, tokens: Tensor | None = None) -> Tensor:
        """`tokens` says which hidden state stands at each position, if some are shared."""
        count = hidden.shape[0] * hidden.shape[1] if tokens is None else tokens.shape[0]
        if count != self.targets.shape[0] or (tokens is None and hidden.shape[:2] != self.shape):
            raise InputError(
                f"the labels have shape {tuple(self.shape)}, but the input has {count} tokens. "
                "Give one label for each token."
            )
        hidden, targets = hidden.flatten(0, 1), self.targets
        if self.gather_ids is not None:
            # With no target, one ignored row: a tensor-parallel head cannot take none.
            rows = self.gather_ids if len(self.gather_ids) else self.gather_ids.new_zeros(1)
            targets = targets[rows]
            tokens = rows if tokens is None else tokens[rows.to(tokens.device)]
        if tokens is not None:
            hidden = hidden.index_select(0, tokens.to(hidden.device))
        self.result = self.score(head, hidden, targets.to(hidden.device), self.logits)
        return self.result


def causal_lm_forward(
    model: PreTrainedModel, original: Callable[..., Any], /, *args: object, **kwargs: Any
) -> object:
    arguments = state_of(model).by_name(args, kwargs)
    wants_logits = arguments.pop("return_logits", None)
    wants_logits = not model.training if wants_logits is None else wants_logits
    if arguments.get("labels") is None:
        return _call(model, original, args, arguments)
    drop_targets_of_padding(arguments)
    kept = arguments.get("logits_to_keep", 0)
    unusual = "ignore_index" in arguments or not (isinstance(kept, int) and kept == 0)
    if request_in(arguments).outer.keep_rows:  # An adapter on the head would get no rows.
        unusual = unusual or type(model.get_output_embeddings()) is not nn.Linear
    options = patch_options(state_of(model).backbones[0])
    if wants_logits or unusual or not (options and options.fused_loss and can_fuse(model)):
        return _finite_without_targets(_call(model, original, args, arguments), arguments)

    scorer = TargetScorer(model, arguments, summed_loss)
    with scorer.scoring(arguments) as inputs:
        output = original(**inputs)
    total = scorer.take_result()
    loss = total / _divisor(arguments.get("num_items_in_batch"), scorer, total.device)
    if output.get("aux_loss") is not None:
        weight = router_weight(model)
        loss = loss + weight * output.aux_loss.to(loss.device)
    output = type(output)(**{**output, "loss": loss, "logits": Unavailable(NO_LOGITS)})
    as_dict = arguments.get("return_dict")
    return (
        output if (model.config.return_dict if as_dict is None else as_dict) else output.to_tuple()
    )


def can_fuse(model: PreTrainedModel) -> bool:
    """Asked at each call, since others may replace the forward or the loss at any time."""
    backbone = state_of(model).backbones[0]
    if backbone_capabilities(backbone.config, type(backbone), patched=True).why_not_fuse_loss:
        return False
    if why_own_loss(model) is not None or not runs_stock_forward(model):
        return False
    if any(isinstance(value, Tensor) for value in _logit_settings(model)):  # which may be trained
        return False
    head = model.get_output_embeddings()
    if _may_change_outputs(_modules_around(model, head)):  # Llama 4's language model has the head.
        return False
    if hasattr(head, "unshard"):  # Its hooks would get the loss in place of logits.
        return not has_foreign_hooks(head)
    return not torch.compiler.is_compiling() or _reaches_head_unchanged(model)


def _reaches_head_unchanged(model: PreTrainedModel) -> bool:
    """Whether the backbone's exit hook can give the scorer what the head would get."""
    backbone, family = state_of(model).backbones[0], family_of(model.config.model_type)
    if family.changes_hidden_states or family.head_drops_keywords or has_foreign_hooks(backbone):
        return False
    return not _may_change_outputs(_modules_around(model, backbone))


def _modules_around(model: nn.Module, part: nn.Module) -> list[nn.Module] | None:
    """The modules on the way from the model down to a part. None if it is no longer in there."""
    paths = [[child] for child in model.children()]
    while paths:
        for path in paths:
            if path[-1] is part:
                return path[:-1]
        paths = [[*path, child] for path in paths for child in path[-1].children()]
    return None


def _may_change_outputs(modules: list[nn.Module] | None) -> bool:
    """Whether any of these runs a hook or a forward that is not transformers' own."""
    return modules is None or any(
        has_foreign_hooks(x) or has_foreign_forward(x) or not is_stock(type(x).forward)
        for x in modules
    )


def has_known_forward(model: PreTrainedModel) -> bool:
    """Whether its forward is transformers' own, or Liger's for a text model.

    Only those can be trusted to pass a pack's boundaries on, and to read `shift_labels`.
    """
    if origin(forward_of(model)).startswith("liger_kernel."):
        return model.config is model.config.get_text_config()
    return runs_stock_forward(model) and not has_foreign_forward(model)


def shifted_labels(arguments: Arguments) -> Tensor:
    """For each position, the label that it predicts."""
    given: Tensor | None = arguments.get("shift_labels")
    if given is not None:
        return given
    return F.pad(arguments["labels"][..., 1:], (0, 1), value=IGNORE_INDEX)


def drop_targets_of_padding(arguments: Arguments) -> None:
    """A padded position has no output to predict from, as a sample alone has no such position."""
    mask, ahead = arguments.get("attention_mask"), arguments.get("shift_labels") is not None
    name = "shift_labels" if ahead else "labels"
    if not isinstance(mask, Tensor) or mask.shape != arguments[name].shape:
        return
    padded = (mask == 0).to(arguments[name].device)
    stray = padded if ahead else F.pad(padded[..., :-1], (1, 0))
    stray = stray & (arguments[name] != IGNORE_INDEX)
    if not torch.compiler.is_compiling() and stray.any():
        warnings.warn(
            "Some labels would be predicted from padding, and hf_attn leaves them out of the loss. "
            "Set the labels of padding, and of the first token after it, to -100.",
            stacklevel=1,
        )
    arguments[name] = arguments[name].masked_fill(stray, IGNORE_INDEX)


def _call(
    model: PreTrainedModel,
    original: Callable[..., Any],
    args: tuple[object, ...],
    arguments: Arguments,
) -> Any:
    args, kwargs = state_of(model).as_call(args, arguments)
    return original(*args, **kwargs)


def _known_targets(arguments: Arguments, targets: Tensor) -> KnownTargets | None:
    if torch.compiler.is_compiling():  # A graph cannot have a size that depends on values.
        return None
    known = request_in(arguments).targets
    labels = arguments["labels" if arguments.get("shift_labels") is None else "shift_labels"]
    if known is not None and known.are_of(labels):
        return known
    return KnownTargets(labels, (targets != IGNORE_INDEX).nonzero().squeeze(1))  # which waits


def _divisor(
    given: Tensor | int | None, scorer: TargetScorer, device: torch.device
) -> Tensor | int:
    count = (scorer.targets != IGNORE_INDEX).sum() if given is None else given
    if not isinstance(count, Tensor):
        return count or 1
    count = count.to(device)
    return count.masked_fill(count == 0, 1)


def _finite_without_targets(output: Any, arguments: Arguments) -> object:
    """The mean over no targets is 0 here, as in the fused loss, where transformers gives NaN."""
    loss = output[0]
    if not isinstance(loss, Tensor) or loss.ndim:
        return output
    none = (shifted_labels(arguments) == IGNORE_INDEX).all().to(loss.device)
    loss = loss.masked_fill(none & loss.isnan(), 0)
    if isinstance(output, tuple):
        return loss, *output[1:]
    output.loss = loss
    return output


def _logits_of(model: PreTrainedModel) -> Logits:
    scale, divisor, softcap = _logit_settings(model)
    return Logits(
        vocabulary=model.config.get_text_config().vocab_size,
        scale=(1.0 if scale is None else scale) / (1.0 if divisor is None else divisor),
        softcap=softcap,
    )


def _logit_settings(model: PreTrainedModel) -> list[Any]:
    """The scale, the divisor and the cap that the model's `forward` would use now, or None."""
    family = family_of(model.config.model_type)
    paths = (family.logit_scale, family.logit_divisor, family.logit_softcap)
    return [None if path is None else _setting(model, path) for path in paths]


def _setting(model: PreTrainedModel, path: str) -> Any:
    value: Any = model
    for name in path.split("."):
        value = model.config.get_text_config() if name == "config" else getattr(value, name)
    return value


def router_weight(model: PreTrainedModel) -> Any:
    """Text models copy it from their configuration as they are built, and composites do not."""
    name = family_of(model.config.model_type).router_weight
    return _setting(model, name if hasattr(model, name) else f"config.{name}")
