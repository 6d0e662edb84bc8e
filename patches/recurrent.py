"""Packs and shared prefixes in the layers of Qwen3-Next, Qwen3.5 and Qwen4 that look backwards.

A gated delta-rule layer carries a state along its row. Here the row is cut wherever a sample starts
or the prefix tree forks, and each piece starts from the state that its parent ended with:

    a b c d        a b ─┬─ c d
    a b e               └─ e

A piece may also start from a state that an earlier pass has left, and leave its own for later ones.

Exactness rests on this, so it is done by hooks: hub kernels would remove a replaced `forward`.
"""

import inspect
from collections import defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from itertools import accumulate, pairwise

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from hf_attn.attention.backends.common import load
from hf_attn.attention.boundaries import Ints, jumps, upload
from hf_attn.attention.seq_info import predecessors
from hf_attn.errors import UnsupportedError
from hf_attn.integration.layout import CONTEXT, Arguments, BatchLayout, Call, layout_in
from hf_attn.models.parts import is_stock
from hf_attn.parallel.carry import Carry
from hf_attn.patches.forwards import has_foreign_forward

HANDLES = "_hf_attn_recurrent_hooks"
RULE, CONVOLUTION = "fla.ops.gated_delta_rule", "causal_conv1d"


@dataclass(frozen=True, kw_only=True)
class RecurrentState:
    """All that the layer needs to know about the tokens so far."""

    history: Tensor  # [1, channels, kernel size - 1]: the convolution's last inputs
    memory: Tensor  # [1, heads, key size, value size]


class BranchCache:
    """A stand-in for the cache in one call of a layer, on pieces that each continue from a state.

    The layer takes states only from a cache, and transformers' caches overwrite theirs in place,
    which would lose their gradients.

    fla's kernel takes several pieces `together`, with a state for each. The convolution does not,
    so each piece is followed by a gap, which is then filled with the next piece's history. To the
    recurrence a gap is a sequence of its own, and its outputs are dropped. The last gap keeps a
    single token from the decoding kernel, which has no backward pass.

    Attributes:
        starts: Each piece's state. None at the start of a sample, and then for all the pieces.
        sizes: The lengths of the pieces and the gaps, as they lie in the call's row.
    """

    record_past = True  # Without it, the layer would update the history in place.

    def __init__(
        self,
        layer: nn.Module,
        pieces: list[Tensor],
        starts: list[RecurrentState | None],
        together: bool,
    ) -> None:
        self.pieces, self.together = pieces, together
        self.starts = [state for state in starts if state is not None]
        self.reach: int = vars(layer)["conv_kernel_size"] - 1
        gap = [self.reach] if together else []
        self.sizes = [size for piece in pieces for size in (piece.shape[1], *gap)]

    def arguments(self) -> Arguments:
        """The layer's arguments, apart from this cache."""
        if not self.together:
            return {"hidden_states": self.pieces[0]}
        gap = self.pieces[0].new_zeros(1, self.reach, self.pieces[0].shape[2])
        ends = np.array([0, *accumulate(self.sizes)], np.int32)
        return {
            "hidden_states": torch.cat([x for piece in self.pieces for x in (piece, gap)], dim=1),
            "cu_seq_lens_q": upload(ends, gap.device),
        }

    def split(self, row: Tensor, *, dim: int) -> tuple[Tensor, ...]:
        """Each piece's part of a tensor that runs along the call's row."""
        return torch.split(row, self.sizes, dim=dim)[::2]

    def end_states(self) -> list[RecurrentState]:
        """After the call, the state at the end of each piece."""
        return [
            RecurrentState(history=history, memory=memory)
            for history, memory in zip(self.histories, self.memories, strict=True)
        ]

    # The rest is what the layer asks of a cache.

    def update_conv_state(self, inputs: Tensor, *_: object, **__: object) -> Tensor:
        """The convolution's inputs [1, channels, T], behind the first piece's history."""
        nothing = inputs.new_zeros(*inputs.shape[:2], self.reach)
        histories = [state.history for state in self.starts] or [nothing] * len(self.pieces)
        pairs = zip(histories, self.split(inputs, dim=2), strict=True)
        runs = [torch.cat(pair, dim=2) for pair in pairs]
        self.histories = [run[..., run.shape[2] - self.reach :] for run in runs]
        return torch.cat([*runs, nothing], dim=2) if self.together else runs[0]

    def get_recurrent_state(self, *_: object, **__: object) -> Tensor | None:
        if not self.starts:
            return None
        gap = [torch.zeros_like(self.starts[0].memory)] if self.together else []
        return torch.cat([x for state in self.starts for x in (state.memory, *gap)])

    def update_recurrent_state(self, memories: Tensor, *_: object, **__: object) -> None:
        self.memories = memories.split(1)[::2]

    def get_conv_state(self, *_: object, **__: object) -> None:
        """None, so that the layer asks `update_conv_state` even for a single token."""

    def get_recurrent_states_to_keep(self, *_: object) -> int:
        return 0

    # transformers 5.17 reads `cache.layers[index].recurrent_states[0]`.

    def has_previous_state(self, *_: object, **__: object) -> bool:
        return bool(self.starts)

    @property
    def layers(self) -> "defaultdict[int, BranchCache]":
        return defaultdict(lambda: self)

    @property
    def recurrent_states(self) -> list[Tensor | None]:
        return [self.get_recurrent_state()]


@dataclass(frozen=True, kw_only=True)
class RowPiece:
    """A run of the row's tokens that has no fork inside."""

    length: int
    parent: int | None  # the piece that it continues
    depth: int  # the number of its ancestors
    carried: int  # the tokens of earlier passes that it continues instead


class Traversal:
    """The calls of one layer that compute a row, parents before their children.

    Attributes:
        latest: The output of the last call, which its caller puts here.
        left: What later passes need, once all calls have run.
    """

    def __init__(self, layer: nn.Module, hidden: Tensor, previous: Ints, carry: Carry | None):
        self.layer, self.hidden, self.carry = layer, hidden, carry
        chunk = carry and carry.own
        self.forks = {fork - chunk.start: fork for fork in chunk.forks} if chunk else {}
        self.pieces = _pieces(previous, list(self.forks))
        self.inputs = hidden.split([piece.length for piece in self.pieces], dim=1)
        self.outputs: dict[int, Tensor] = {}
        self.saved: dict[Hashable, Tensor] = {}
        self.latest: Tensor
        self.calls: Iterator[Arguments]

    def from_the_start(self) -> Iterator[Arguments]:
        """One call for each sample, on all of its tokens. This asks nothing of the layer."""
        parents = {piece.parent for piece in self.pieces}
        for leaf in (number for number in range(len(self.pieces)) if number not in parents):
            path = [leaf]
            while (parent := self.pieces[path[0]].parent) is not None:
                path.insert(0, parent)
            carried = self.pieces[path[0]].carried
            earlier = self.carry.earlier(self.layer, range(carried)) if self.carry else []
            inputs = [*(rows[None] for rows in earlier), *(self.inputs[number] for number in path)]
            yield {"hidden_states": torch.cat(inputs, dim=1)}
            outputs = self.latest[:, carried:].split([self.pieces[x].length for x in path], dim=1)
            self.outputs = dict(zip(path, outputs, strict=True)) | self.outputs
        self.saved = {self.layer: self.hidden[0]}

    def from_states(self, keyword: str, *, together: bool) -> Iterator[Arguments]:
        """One call for each piece, or for all the pieces of each depth `together`."""
        rounds: dict[tuple[int, bool], list[int]] = {}
        for number, piece in enumerate(self.pieces):
            key = piece.depth if together else number, piece.carried > 0
            rounds.setdefault(key, []).append(number)
        states: dict[int | None, RecurrentState] = {}
        for _, numbers in sorted(rounds.items()):
            pieces = [self.pieces[number] for number in numbers]
            starts = [self._carried(x) if x.carried else states.get(x.parent) for x in pieces]
            inputs = [self.inputs[number] for number in numbers]
            cache = BranchCache(self.layer, inputs, starts, together)
            yield {**cache.arguments(), keyword: cache}
            self.outputs.update(zip(numbers, cache.split(self.latest, dim=1), strict=True))
            states.update(zip(numbers, cache.end_states(), strict=True))
        for number, end in enumerate(accumulate(piece.length for piece in self.pieces)):
            if end in self.forks:
                # A copy, since a state is a view of all that the call has computed.
                own = vars(states[number]).items()
                self.saved |= {((self.layer, name), self.forks[end]): x.clone() for name, x in own}

    def _carried(self, piece: RowPiece) -> RecurrentState:
        assert self.carry is not None
        history, memory = (
            self.carry.state_after((self.layer, name), piece.carried)
            for name in ("history", "memory")
        )
        return RecurrentState(history=history, memory=memory)


def layers_of(decoder: PreTrainedModel) -> list[nn.Module]:
    """The layers that need `hook`."""
    modules = dict(decoder.named_modules())
    found = [module for name, module in modules.items() if name.endswith(".linear_attn")]
    if len(found) < decoder.config.layer_types.count("linear_attention"):
        raise UnsupportedError(
            f"{type(decoder).__name__} has no linear_attn in its recurrent layers, so it cannot be "
            "patched and was left as it is. With this version of transformers, use "
            'attn_implementation="hf_attn" alone.'
        )
    n_grams = [module for name, module in modules.items() if name.endswith(".ple")]
    blocks = [module for module in modules.values() if hasattr(module, "linear_attn")]
    return found + n_grams + blocks


def hook(layer: nn.Module) -> None:
    unhook(layer)
    if hasattr(layer, "linear_attn"):
        handles = [layer.register_forward_pre_hook(_keep_innermost)]
    elif hasattr(layer, "ple_embedding"):
        handles = [layer.register_forward_hook(_redo_starts, with_kwargs=True, prepend=True)]
    else:
        handles = [
            layer.register_forward_pre_hook(_first_call, with_kwargs=True),
            layer.register_forward_hook(_other_calls, with_kwargs=True, prepend=True),
        ]
    vars(layer)[HANDLES] = handles


def unhook(layer: nn.Module) -> None:
    for handle in vars(layer).pop(HANDLES, ()):
        handle.remove()


def has_kernels(hidden: Tensor, libraries: tuple[str, ...] = (RULE, CONVOLUTION)) -> bool:
    """Whether transformers runs these libraries' kernels, which take the boundaries of a pack."""
    on_gpu = hidden.is_cuda or hidden.is_xpu
    return on_gpu and not any(isinstance(load(name, ""), str) for name in libraries)


@torch.compiler.disable
def _keep_innermost(block: nn.Module, args: object) -> None:
    """Others' hooks must see a layer's whole row, also those that were added after ours."""
    for layer in block.children():
        for handle in vars(layer).get(HANDLES, ()):
            hooks = handle.hooks_dict_ref()
            hooks.move_to_end(handle.id, last=hooks is layer._forward_pre_hooks)


@torch.compiler.disable
def _first_call(layer: nn.Module, args: tuple[Tensor, ...], kwargs: Arguments) -> Call | None:
    """The layer's own call becomes the first of the traversal."""
    if (layout := _with_boundaries(kwargs)) is None:
        return None
    assert layout.slices is not None
    hidden = args[0] if args else kwargs["hidden_states"]
    seq_info, carry = layout.slices.seq_info, layout.carry
    is_tree = seq_info.segments.is_tree
    stock = _runs_stock_code(layer)  # Other code may ignore the boundaries, or detach the states.
    if stock and not is_tree and has_kernels(hidden):
        ends = seq_info.cu_seqlens_q.to(hidden.device)
        sample = torch.repeat_interleave(ends.diff(), output_size=hidden.shape[1]).int()
        return (), {"hidden_states": hidden, "cu_seq_lens_q": ends, "seq_idx": sample[None]}

    previous = predecessors(seq_info) if carry is None else carry.previous
    traversal, together = Traversal(layer, hidden, previous, carry), has_kernels(hidden, (RULE,))
    if stock and (is_tree or together):
        keyword = "cache" if "cache" in kwargs else "cache_params"
        traversal.calls = traversal.from_states(keyword, together=together)
    else:
        traversal.calls = traversal.from_the_start()
    return (), {**next(traversal.calls), CONTEXT: traversal}


@torch.compiler.disable
def _other_calls(layer: nn.Module, args: object, kwargs: Arguments, output: Tensor) -> Tensor:
    if not isinstance(traversal := kwargs.get(CONTEXT), Traversal):
        return output
    traversal.latest = output
    for arguments in traversal.calls:
        traversal.latest = layer.forward(**arguments)
    output = torch.cat([traversal.outputs[number] for number in sorted(traversal.outputs)], dim=1)
    return output if traversal.carry is None else traversal.carry.leave(traversal.saved, output)


@torch.compiler.disable
def _redo_starts(
    layer: nn.Module, args: tuple[Tensor, ...], kwargs: Arguments, output: Tensor
) -> Tensor:
    """Qwen4's n-gram layer looks a few tokens back, so only each segment's start has gone wrong.

    Those tokens are computed again, one row for each segment, behind their true predecessors.
    """
    if (layout := _with_boundaries(kwargs)) is None:
        return output
    assert layout.slices is not None
    n_grams, device = vars(layer.get_submodule("ple_embedding")), output.device
    reach: int = vars(layer)["short_conv_state_len"] + n_grams["context_len"]
    own = {(layer, "hidden"): args[0][0].to(device), (layer, "ids"): args[1][0].to(device)}
    if (carry := layout.carry) is None:
        earlier, previous = range(0), predecessors(layout.slices.seq_info)
        hidden, ids = own.values()
    else:
        earlier, previous = carry.joined(reach)
        hidden, ids = (torch.cat([*carry.earlier(key, earlier), x]) for key, x in own.items())

    starts = np.union1d(len(earlier), jumps(previous))
    first = starts[:, None] + np.arange(reach)
    redone = np.arange(reach) < np.diff(starts, append=len(previous))[:, None]
    windows = np.where(redone, first, -1)
    for _ in range(reach):
        earliest = windows[:, :1]
        windows = np.hstack([np.where(earliest < 0, -1, previous[earliest]), windows])

    places = upload(windows, device)
    ids = ids[places].masked_fill(places < 0, n_grams["eos_token_id"])
    again = layer.forward(hidden[places], ids, None, conv_mask=places >= 0)
    mended = again[:, reach:].flatten(0, 1)[upload(np.flatnonzero(redone), device)]
    output = output.index_copy(1, upload(first[redone] - len(earlier), device), mended[None])
    return output if carry is None else carry.leave(own, output)


def _runs_stock_code(layer: nn.Module) -> bool:
    """Where the `kernels` package is installed it wraps the forward, only to choose functions."""
    forward = inspect.unwrap(
        type(layer).forward,
        stop=lambda x: not getattr(x, "__globals__", {}).get("__name__", "").startswith("kernels."),
    )
    return is_stock(forward) and not has_foreign_forward(layer)


def _with_boundaries(kwargs: Arguments) -> BatchLayout | None:
    """The layout of a row that the entry has made. None if the layer can run on it as it is."""
    layout = layout_in(kwargs)
    if layout is None or layout.repacking is None:
        return None
    return layout if layout.carry or len(layout.repacking.slices.seq_info.lengths) > 1 else None


def _pieces(previous: Ints, forks: list[int]) -> list[RowPiece]:
    """`previous` is as in `Carry`. A piece also ends at each of `forks`."""
    starts = jumps(previous)
    after_parents = (previous[starts] + 1).clip(min=0)
    cuts = np.unique([0, *starts, *after_parents, *forks, len(previous)]).tolist()
    ending_at = {stop - 1: number for number, stop in enumerate(cuts[1:])}
    pieces: list[RowPiece] = []
    for start, stop in pairwise(cuts):
        parent, carried = ending_at.get(previous[start]), max(0, -1 - int(previous[start]))
        depth = 0 if parent is None else pieces[parent].depth + 1
        pieces.append(RowPiece(length=stop - start, parent=parent, depth=depth, carried=carried))
    return pieces
