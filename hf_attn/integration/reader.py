"""Reading the samples out of one attention call, on the host."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from torch import Tensor

from hf_attn.attention import boundaries
from hf_attn.attention.boundaries import Ints
from hf_attn.attention.config import AttentionConfig
from hf_attn.attention.layout import (
    Layout,
    Tokens,
    build_layout,
    real_tokens,
    restrict,
    same_sample,
)
from hf_attn.attention.seq_info import SeqInfo
from hf_attn.integration import guards
from hf_attn.integration.callers import cache_in_use, model_calls
from hf_attn.integration.closures import Rule, read_rule
from hf_attn.integration.forward_context import ForwardContext, Lengths
from hf_attn.integration.keywords import DP_METADATA, GATHER_IDS, OBSERVERS, PREPARED, SHARED_KEYS
from hf_attn.integration.mask import MaskRequest

Mask = MaskRequest | Tensor | None
READ = (
    "seq_info",
    "cu_seq_lens_q",
    "cu_seq_lens_k",
    "seq_idx",
    "position_ids",
    DP_METADATA,
    GATHER_IDS,
    OBSERVERS,
    PREPARED,
    SHARED_KEYS,
)


@dataclass(frozen=True, kw_only=True)
class Route:
    """What `run_attention` is told: a finished layout, or what it can lay out by itself."""

    rule: Rule
    layout: Layout | None = None
    seq_info: SeqInfo | None = None
    mask: Tensor | None = None
    packed: bool = False
    decoding: bool = False  # one query a row, and `mask` alone says what it sees


class Reader:
    """Reads one attention call, and the model calls around it."""

    forward: ForwardContext

    def __init__(self, module: Any, q: Tensor, k: Tensor, mask: Mask, kwargs: dict[str, Any]):
        self.module, self.kwargs, self.device = module, kwargs, q.device
        self.rows, self.queries, self.keys = q.shape[0], q.shape[2], k.shape[2]
        self.calls = model_calls()
        self.given = dict(self.calls[0].arguments) if self.calls else {}
        self.given.update({name: kwargs[name] for name in READ if kwargs.get(name) is not None})
        own = mask.arguments["config"] if isinstance(mask, MaskRequest) else None
        self.config = own or getattr(module, "config", None)
        if self.config is None and self.calls:
            self.config = self.calls[0].module.config
        guards.check_model(self.config, self.calls)

    def decode(self, request: MaskRequest) -> Route:
        def count() -> Lengths:
            real = self._numbers(request) > 0
            return tuple(real[:, -1].astype(int).tolist()), tuple(real.sum(axis=1).tolist())

        guards.check_cache(cache_in_use(), continued=True)
        self._report(ForwardContext(count))
        self.given, self.kwargs, self.calls = {}, {}, []  # `count` may outlive the forward
        mask = None if request.decode_mask is None else request.decode_mask.to(self.device)
        return Route(rule=Rule(), mask=mask, decoding=True)

    def extend(self, request: MaskRequest) -> Route:
        rule = read_rule(request.function)
        if rule == Rule() and not (self.queries == self.keys and self._is_text_alone()):
            tokens = self._cross_tokens(request)
            self._report_tokens(tokens, 0)
        else:
            tokens = self._own_tokens(request)
        if rule is None and tokens.keys is not None:
            raise ValueError("this model's mask cannot follow shared prefixes: switch them off")
        if rule is None:
            guards.warn_general_mask()
            mask = request.dense().to(self.device)
            if guards.is_packed(tokens):
                mask = restrict(mask, same_sample(tokens, self.device))
            return Route(rule=Rule(), layout=Layout(mask=mask), packed=guards.is_packed(tokens))
        return self._laid_out(tokens, rule)

    def without_request(self, mask: Tensor | None, rule: Rule) -> Route:
        """No mask (a paged cache, an image encoder), or a tensor from the caller or the model.

        Nothing can be kept for a checkpoint's second pass. So the result
        rests on this call's own arguments, and the model calls around it can only refuse.
        """
        seq_info = explicit_boundaries(self.kwargs)
        if mask is not None and mask.ndim == 4:
            guards.warn_general_mask()
        if mask is None and seq_info is not None:
            tokens = real_tokens(*self._all_real(), seq_info)
            self._check_and_report(tokens, 0)
            return self._laid_out(tokens, rule)
        own_mask = self.given.get("attention_mask")
        if self.calls and self._is_text_alone() and getattr(own_mask, "ndim", 0) != 4:
            tokens = self._split(self._callers_numbers(own_mask), explicit_boundaries(self.given))
            self._check_and_report(tokens, 0)
            guards.check_no_leak(tokens, mask, self.config)
        else:
            self._report_tokens(real_tokens(*self._all_real(), seq_info), 0)
        return Route(rule=rule, seq_info=seq_info, mask=mask, packed=seq_info is not None)

    def _own_tokens(self, request: MaskRequest) -> Tokens:
        """Self-attention: the queries are the newest tokens, and the keys a stretch of them all."""
        numbers, start = self._numbers(request), int(request.arguments["kv_offset"])
        real, past = numbers > 0, numbers.shape[1] - self.queries
        kv_real = np.pad(real[:, start:], ((0, 0), (0, self.keys)))[:, : self.keys]
        seq_info = explicit_boundaries(self.given)
        if (keys := self.given.get(SHARED_KEYS)) is not None:
            tokens = real_tokens(real, np.ones((1, len(keys)), bool), seq_info)
            tokens, forgotten = replace(tokens, keys=keys), 0
        elif seq_info is not None and not seq_info._square:
            tokens, forgotten = real_tokens(real[:, past:], kv_real, seq_info), 0
        elif not past:
            tokens, forgotten = replace(self._split(numbers, seq_info), kv_real=kv_real), 0
            guards.check_cache(cache_in_use(), continued=False, packed=guards.is_packed(tokens))
        else:
            guards.check_cache(cache_in_use(), continued=True)
            guards.check_unpacked_on_cache(self._split(numbers[:, past:], seq_info))
            first_kept = np.where(kv_real.any(axis=1), kv_real.argmax(axis=1) + start, 0)
            tokens = real_tokens(real[:, past:], kv_real, None)
            tokens = replace(tokens, evicted=first_kept - real.argmax(axis=1))
            forgotten = real[:, :start].sum(axis=1)
        self._check_and_report(tokens, forgotten)
        return tokens

    def _cross_tokens(self, request: MaskRequest) -> Tokens:
        """The mask marks the keys alone."""
        q_real, kv_real = self._all_real()
        if request.padding is not None:
            padding = boundaries.to_host(request.padding)[:, int(request.arguments["kv_offset"]) :]
            kv_real = np.pad(padding, ((0, 0), (0, self.keys)))[:, : self.keys].astype(bool)
        return real_tokens(q_real, kv_real, None)

    def _split(self, numbers: Ints, seq_info: SeqInfo | None) -> Tokens:
        """Divide tokens that have no past into samples."""
        if seq_info is None:
            lengths = boundaries.segment_lengths(numbers, self._positions())
            return Tokens(
                q_real=numbers > 0, kv_real=numbers > 0, lengths=lengths, kv_lengths=lengths
            )
        return real_tokens(numbers > 0, numbers > 0, seq_info)

    def _positions(self) -> Ints | None:
        position_ids = self.given.get("position_ids")
        if position_ids is None or not hasattr(self.config, "vocab_size"):  # not text
            return None
        positions = boundaries.read_positions(position_ids)
        if positions.shape[1] not in (1, self.rows) or positions.shape[2] != self.queries:
            raise ValueError(
                f"position_ids has shape {tuple(position_ids.shape)}, but the input has "
                f"{self.rows} rows of {self.queries} tokens"
            )
        return positions

    def _numbers(self, request: MaskRequest) -> Ints:
        """The 2-D mask over all tokens so far, with the segment numbers the caller gave it."""
        total = int(request.arguments["q_offset"]) + self.queries
        mask, original = request.padding, self.given.get("attention_mask")
        if mask is None:
            return np.ones((self.rows, total), np.int64)
        if isinstance(original, Tensor) and original.shape == mask.shape:
            mask = original
        numbers = boundaries.read_mask(mask)
        if len(numbers) not in (1, self.rows) or numbers.shape[1] < total:
            raise ValueError(
                f"attention_mask has shape {numbers.shape}, but there are {self.rows} rows of "
                f"{total} tokens, the cached ones included. Give it a column for each."
            )
        return np.broadcast_to(numbers[:, :total], (self.rows, total))

    def _callers_numbers(self, mask: Any) -> Ints:
        if isinstance(mask, Tensor) and mask.shape == (self.rows, self.queries):
            return boundaries.read_mask(mask)
        return np.ones((self.rows, self.queries), np.int64)

    def _all_real(self) -> tuple[boundaries.Bools, boundaries.Bools]:
        return np.ones((self.rows, self.queries), bool), np.ones((self.rows, self.keys), bool)

    def _is_text_alone(self) -> bool:
        crossing = any(
            getattr(self.config, name, False)
            for name in ("is_encoder_decoder", "add_cross_attention")
        )
        return not crossing and hasattr(self.config, "vocab_size")

    def _laid_out(self, tokens: Tokens, rule: Rule) -> Route:
        config = AttentionConfig(**vars(rule))
        layout = build_layout(tokens, config, self.device)
        if layout.mask is not None:
            guards.warn_general_mask()
        return Route(rule=rule, layout=layout, packed=guards.is_packed(tokens))

    def _check_and_report(self, tokens: Tokens, forgotten: Ints | int) -> None:
        if getattr(self.given.get("seq_info"), "_filler", 0):  # which is no sample
            q_real = tokens.q_real.copy()
            q_real[-1, q_real.shape[1] - self.given["seq_info"]._filler :] = False
            tokens = replace(
                tokens,
                q_real=q_real,
                lengths=tokens.lengths[:-1],
                kv_lengths=tokens.kv_lengths[:-1],
            )
        guards.warn_if_rope_couples(self.config, tokens)
        if not self.given.get(PREPARED):
            guards.check_samples(self.config, self.calls, tokens)
        self._report_tokens(tokens, forgotten)

    def _report_tokens(self, tokens: Tokens, forgotten: Ints | int) -> None:
        lengths = tuple(tokens.lengths.tolist()), tuple((tokens.kv_lengths + forgotten).tolist())
        self._report(ForwardContext(lambda: lengths, self.kwargs.get("block_table")))

    def _report(self, forward: ForwardContext) -> None:
        self.forward, forward.gather_ids = forward, self.given.get(GATHER_IDS)
        forward.dp_metadata = self.given.get(DP_METADATA)
        forward._shared = SHARED_KEYS in self.given
        for report in self.given.get(OBSERVERS, ()):
            report(forward)


def explicit_boundaries(arguments: dict[str, Any]) -> SeqInfo | None:
    seq_info, cumulative = arguments.get("seq_info"), arguments.get("cu_seq_lens_q")
    if seq_info is None and cumulative is not None:
        return SeqInfo.from_cu_seqlens(cumulative, arguments.get("cu_seq_lens_k"))
    if seq_info is None and arguments.get("seq_idx") is not None:
        numbers = np.atleast_2d(boundaries.read_integers(arguments["seq_idx"], "seq_idx"))
        return SeqInfo.from_lengths(boundaries.segment_lengths(numbers - numbers.min() + 1))
    if seq_info is not None and not isinstance(seq_info, SeqInfo):
        raise ValueError(f"seq_info must be a SeqInfo, got {type(seq_info).__name__}")
    return seq_info
