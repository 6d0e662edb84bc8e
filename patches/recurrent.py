"""Packs and shared prefixes in the layers of Qwen3-Next, Qwen3.5 and Qwen4 that look backwards.

A gated delta-rule layer carries a state along its row. Here the row is cut wherever a sample starts
or the prefix tree forks, and each piece starts from the state that its parent ended with:

    a b c d        a b ─┬─ c d
    a b e               └─ e

Exactness rests on this, so it is done by hooks: hub kernels would remove a replaced `forward`.
"""

import inspect
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from hf_attn.attention.backends.libraries import load
from hf_attn.attention.boundaries import Ints, upload
from hf_attn.attention.seq_info import SeqInfo
from hf_attn.errors import UnsupportedError
from hf_attn.integration.layout import CONTEXT, Arguments, Call, layout_in
from hf_attn.models.parts import is_stock
from hf_attn.patches.forwards import has_foreign_forward
from hf_attn.patches.recurrent_state import BranchCache, RecurrentState

HANDLES = "_hf_attn_recurrent_hooks"
RULE, CONVOLUTION = "fla.ops.gated_delta_rule", "causal_conv1d"


@dataclass(frozen=True, kw_only=True)
class RowPiece:
    """A run of the row's tokens that has no fork inside."""

    length: int
    parent: int | None  # the piece that it continues
    depth: int  # the number of its ancestors


class Traversal:
    """The calls of one layer that compute a row, parents before their children."""

    def __init__(self, hidden: Tensor, seq_info: SeqInfo) -> None:
        self.pieces = _pieces(seq_info)
        self.inputs = hidden.split([piece.length for piece in self.pieces], dim=1)
        self.outputs: dict[int, Tensor] = {}
        self.latest: Tensor  # the output of the last call, which its caller puts here
        self.calls: Iterator[Arguments]

    def from_the_start(self) -> Iterator[Arguments]:
        """One call for each sample, on all of its tokens. This asks nothing of the layer."""
        parents = {piece.parent for piece in self.pieces}
        for leaf in (number for number in range(len(self.pieces)) if number not in parents):
            path = [leaf]
            while (parent := self.pieces[path[0]].parent) is not None:
                path.insert(0, parent)
            yield {"hidden_states": torch.cat([self.inputs[number] for number in path], dim=1)}
            outputs = self.latest.split([self.pieces[number].length for number in path], dim=1)
            self.outputs = dict(zip(path, outputs, strict=True)) | self.outputs

    def from_states(self, layer: nn.Module, keyword: str, *, together: bool) -> Iterator[Arguments]:
        """One call for each piece, or for all the pieces of each depth `together`."""
        rounds: dict[int, list[int]] = {}
        for number, piece in enumerate(self.pieces):
            rounds.setdefault(piece.depth if together else number, []).append(number)
        states: dict[int | None, RecurrentState] = {}
        for numbers in rounds.values():  # A depth first occurs after the depth above it.
            starts = [states.get(self.pieces[number].parent) for number in numbers]
            cache = BranchCache(
                layer, [self.inputs[number] for number in numbers], starts, together
            )
            yield {**cache.arguments(), keyword: cache}
            self.outputs.update(zip(numbers, cache.split(self.latest, dim=1), strict=True))
            states.update(zip(numbers, cache.end_states(), strict=True))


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
    if (seq_info := _segments(kwargs)) is None:
        return None
    hidden = args[0] if args else kwargs["hidden_states"]
    stock = _runs_stock_code(layer)  # Other code may ignore the boundaries, or detach the states.
    if stock and not seq_info.segments.is_tree and has_kernels(hidden):
        ends = seq_info.cu_seqlens_q.to(hidden.device)
        sample = torch.repeat_interleave(ends.diff(), output_size=hidden.shape[1]).int()
        return (), {"hidden_states": hidden, "cu_seq_lens_q": ends, "seq_idx": sample[None]}

    traversal, together = Traversal(hidden, seq_info), has_kernels(hidden, (RULE,))
    if stock and (seq_info.segments.is_tree or together):
        keyword = "cache" if "cache" in kwargs else "cache_params"
        traversal.calls = traversal.from_states(layer, keyword, together=together)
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
    return torch.cat([traversal.outputs[number] for number in sorted(traversal.outputs)], dim=1)


@torch.compiler.disable
def _redo_starts(
    layer: nn.Module, args: tuple[Tensor, ...], kwargs: Arguments, output: Tensor
) -> Tensor:
    """Qwen4's n-gram layer looks a few tokens back, so only each segment's start has gone wrong.

    Those tokens are computed again, one row for each segment, behind their true predecessors.
    """
    if (seq_info := _segments(kwargs)) is None:
        return output
    n_grams = vars(layer.get_submodule("ple_embedding"))
    reach: int = vars(layer)["short_conv_state_len"] + n_grams["context_len"]
    previous, lengths = _predecessors(seq_info), np.array(seq_info.lengths)
    first = (lengths.cumsum() - lengths)[lengths > 0, None] + np.arange(reach)
    redone = np.arange(reach) < lengths[lengths > 0, None]
    windows = np.where(redone, first, -1)
    for _ in range(reach):
        earliest = windows[:, :1]
        windows = np.hstack([np.where(earliest < 0, -1, previous[earliest]), windows])

    (hidden, ids), places = args[:2], upload(windows, output.device)
    ids = ids[0].to(places.device)[places].masked_fill(places < 0, n_grams["eos_token_id"])
    again = layer.forward(hidden[0].to(places.device)[places], ids, None, conv_mask=places >= 0)
    own = again[:, reach:].flatten(0, 1)[upload(np.flatnonzero(redone), output.device)]
    return output.index_copy(1, upload(first[redone], output.device), own[None])


def _runs_stock_code(layer: nn.Module) -> bool:
    """Where the `kernels` package is installed it wraps the forward, only to choose functions."""
    forward = inspect.unwrap(
        type(layer).forward,
        stop=lambda x: not getattr(x, "__globals__", {}).get("__name__", "").startswith("kernels."),
    )
    return is_stock(forward) and not has_foreign_forward(layer)


def _segments(kwargs: Arguments) -> SeqInfo | None:
    """The segments of the row that the entry has made. None if there is nothing to keep apart."""
    layout = layout_in(kwargs)
    if layout is None or layout.repacking is None:
        return None
    seq_info = layout.repacking.slices.seq_info
    return seq_info if len(seq_info.lengths) > 1 else None


def _predecessors(seq_info: SeqInfo) -> Ints:
    """For each token of the row, the one before it in its sample, or -1."""
    lengths = np.array(seq_info.lengths)
    parents = np.array(seq_info.segments.parents or [-1] * len(lengths))
    previous = np.arange(lengths.sum()) - 1
    previous[(lengths.cumsum() - lengths)[lengths > 0]] = parents[lengths > 0]
    return previous


def _pieces(seq_info: SeqInfo) -> list[RowPiece]:
    previous = _predecessors(seq_info)
    jumps = np.flatnonzero(previous != np.arange(len(previous)) - 1)
    cuts = np.unique([0, *jumps, *(previous[jumps] + 1), len(previous)]).tolist()
    ending_at = {stop - 1: number for number, stop in enumerate(cuts[1:])}
    pieces: list[RowPiece] = []
    for start, stop in pairwise(cuts):
        parent = ending_at.get(previous[start])
        depth = 0 if parent is None else pieces[parent].depth + 1
        pieces.append(RowPiece(length=stop - start, parent=parent, depth=depth))
    return pieces
