"""What the planner takes, a `GlobalBatch`, and what it gives: a list of `Pass`es for each rank."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

from hf_attn.attention.boundaries import Ints
from hf_attn.packing.sample import Sample

Example = tuple[Sample, ...]  # what has one loss: a sample, or the two sides of a preference pair


@dataclass(frozen=True, kw_only=True)
class GlobalBatch:
    """The examples of one optimizer step, on all ranks. A rank fetches only those that it needs."""

    lengths: Ints  # each example's tokens
    fetch: Callable[[int], Example]
    checksum: int = 0  # of all the data, or of a stream up to here
    ends_epoch: bool = False
    source: str | None = None  # in evaluation, the source that all its examples come from

    def samples_in(self, passes: Iterable["Pass"]) -> list[Sample]:
        """The whole sample that each of their pieces is a part of."""
        return [self.fetch(piece.example)[piece.side] for one in passes for piece in one.pieces]


class Piece(NamedTuple):
    """The tokens from `start` to `stop` of one side of an example. A `stop` of None is its end."""

    example: int
    side: int = 0
    start: int = 0
    stop: int | None = None


class Purpose(Enum):
    """Why a pass runs. Only `LOSS` has gradients."""

    LOSS = auto()
    PREVIEW = auto()  # leaves keys, states and log-probabilities for later passes
    REFERENCE = auto()  # leaves the log-probabilities of the model without its adapter
    ROUTING = auto()  # leaves how many tokens choose each expert


@dataclass(frozen=True, kw_only=True)
class EarlierPasses:
    """The pieces continue a prefix that earlier passes of this rank have computed, in chunks.

    Attributes:
        parent: The number of that prefix's last chunk. None if the pieces start their samples.
        chunk: The pass's own number, if it is a chunk that later passes continue or read. With
            gradients, a chunk runs twice: as a preview before those, and for its loss after them.
            Its first piece has all its tokens.
    """

    parent: int | None
    chunk: int | None = None


@dataclass(frozen=True, kw_only=True)
class OtherRanks:
    """All ranks run this pass together, since some of its examples are cut over them.

    Attributes:
        slices: Each rank's pieces of those examples. They come last in its pass.
        owners: For each rank, those of the examples that count for it.
    """

    slices: tuple[tuple[Piece, ...], ...]
    owners: tuple[tuple[int, ...], ...]


@dataclass(frozen=True, kw_only=True)
class Pass:
    """One forward of one rank. Without pieces it is idle, and only keeps the ranks in step.

    Attributes:
        pieces: Runs of tokens. With shared prefixes, what several of them have runs once.
        examples: Those that count here. All their tokens have been computed once it has run.
        past: Where the pieces' earlier tokens are. None if every piece is a whole sample.
    """

    pieces: tuple[Piece, ...] = ()
    examples: tuple[int, ...] = ()
    purpose: Purpose = Purpose.LOSS
    past: EarlierPasses | OtherRanks | None = None

    @property
    def chunk(self) -> int | None:
        return self.past.chunk if isinstance(self.past, EarlierPasses) else None


StepPlan = list[list[Pass]]  # for each rank


@dataclass(frozen=True, kw_only=True)
class Rules:
    """What the model, the loss and the settings let the planner do. None changes the result.

    Attributes:
        sides: The samples in an example.
        share_prefixes: Compute a prefix that several samples have once.
        context_parallel: Cut samples over the ranks.
        chunk_trees: Cut a prefix tree that is larger than a forward over several passes.
        chunk_samples: Do so with a sample that shares nothing, too. Otherwise it runs whole.
        costly_copies: Each copy of a shared token takes memory, and not only each target.
        backward: The passes have gradients. False in evaluation.
        reference: The loss needs the log-probabilities of the model without its adapter.
        router_loss: The loss needs the experts' counts over the whole step.
    """

    sides: int = 1
    share_prefixes: bool = False
    context_parallel: bool = False
    chunk_trees: bool = False
    chunk_samples: bool = False
    costly_copies: bool = False
    backward: bool = True
    reference: bool = False
    router_loss: bool = False


def pack_of(examples: Iterable[int], sides: int) -> Pass:
    """The pass that holds these examples whole."""
    examples = tuple(examples)
    pieces = tuple(Piece(example, side) for example in examples for side in range(sides))
    return Pass(pieces=pieces, examples=examples)
