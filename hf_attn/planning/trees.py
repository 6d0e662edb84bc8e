"""Planning with shared prefixes, for trees of any size.

A tree that fits a forward is one pass. A larger one is walked. Its trunk, the path down which too
much is left for one forward, is cut into chunks. What branches off the trunk is packed:

    a a a a b b b b ─┬─ e e        preview a, preview b     which leave their keys and states
        │            └─ f f f      loss of c and e          whose backward adds to those gradients
        └─ c c                     loss of f
                                   loss of b, loss of a     whose backward takes them in

So each token runs once with gradients and at most once without, and only the path from the root is
held meanwhile.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import count, pairwise
from typing import NamedTuple

import numpy as np

from hf_attn.attention.boundaries import Ints
from hf_attn.loss.chunked import IGNORE_INDEX
from hf_attn.packing.pixels import ImageRef
from hf_attn.packing.prefix_tree import common_prefix, sort_by_prefix
from hf_attn.planning.cost import COPIES_PER_TOKEN, Budget
from hf_attn.planning.packs import ImageCosts, fill_bins, split_sorted_step
from hf_attn.planning.passes import (
    EarlierPasses,
    Example,
    GlobalBatch,
    Pass,
    Piece,
    Purpose,
    Rules,
    StepPlan,
    pack_of,
)

# A forward repeats a prefix of up to this share of `max_tokens`, such as a short system prompt.
# Carrying it would take two more passes.
WORTH_CARRYING = 1 / 20


class Forest:
    """Some of a step's examples, sorted so that each shares most with the one before it.

    An example shares only its stem: the tokens that all its sides begin with. The arrays have an
    entry for each example, in sorted order.

    Attributes:
        indices: Its number in the step.
        stems: The tokens of its stem.
        shared: How many of those the example before it has too.
        lengths: Its tokens, with the stem counted once.
        copies: The rows of logits or loss that it needs, whatever it shares.
        images: Its images, with those of the stem counted once.
    """

    def __init__(self, batch: GlobalBatch, indices: Ints, rules: Rules) -> None:
        stems = [_stem(batch.fetch(index)) for index in indices.tolist()]
        order, self.shared = sort_by_prefix(stems)
        self.indices, self.stems = indices[order], np.array([len(x) for x in stems])[order]
        self.lengths = batch.lengths[self.indices] - (rules.sides - 1) * self.stems
        self.copies = batch.lengths[self.indices]
        examples = [batch.fetch(index) for index in self.indices.tolist()]
        self.images = list(map(_images, examples, self.stems))
        if not rules.costly_copies:
            self.copies = np.array([sum(side.targets for side in x) for x in examples])

    def image_costs(self, budget: Budget) -> ImageCosts:
        shared = (
            [image for image in images if image.start < count]
            for images, count in zip(self.images, self.shared, strict=True)
        )
        whole, part = ([budget.cost_of_images(x) for x in each] for each in (self.images, shared))
        return np.array(whole), np.array(part)


class Subtree(NamedTuple):
    """The examples from `low` to `high` of a forest, after the `depth` tokens that they share."""

    low: int
    high: int
    depth: int


def plan_trees(batch: GlobalBatch, indices: Ints, budget: Budget, rules: Rules) -> StepPlan:
    """Each rank's passes for these examples, with like examples on the same rank."""
    forest = Forest(batch, indices, rules)
    walk = TreeWalk(batch, forest, budget.max_tokens, rules)
    plan: StepPlan = []
    images = forest.image_costs(budget)
    for forwards in split_sorted_step(forest.lengths, forest.shared, forest.copies, budget, images):
        plan.append(passes := [])
        # Neighbouring forwards that would repeat a long prefix are walked as one tree instead.
        least = WORTH_CARRYING * budget.max_tokens if rules.chunk_trees else np.inf
        is_text = [not any(forest.images[x] for x in own) for own in forwards]  # Only text is cut.
        starts = [
            n
            for n, own in enumerate(forwards)
            if not (n and forest.shared[own[0]] > least and is_text[n - 1] and is_text[n])
        ]
        for first, stop in pairwise([*starts, len(forwards)]):
            low, high = forwards[first][0], forwards[stop - 1][-1] + 1
            too_long = rules.chunk_samples and forest.lengths[low] > budget.max_tokens
            if stop - first > 1 or (too_long and is_text[first]):
                passes += walk.passes(Subtree(low, high, 0))
            else:
                passes.append(pack_of(forest.indices[low:high].tolist(), rules.sides))
    return plan


def plan_long_example(
    batch: GlobalBatch,
    index: int,
    max_tokens: int,
    numbers: Iterator[int],
    depth: int = 0,
    parent: int | None = None,
) -> list[Pass]:
    """The passes for what one example has after `depth` tokens, which chunk `parent` ends.

    Every side is previewed before any has its loss, since a pair's loss depends on all of them.
    `numbers` gives the chunks theirs.
    """
    if not all(sample.is_text for sample in batch.fetch(index)):  # Images are not cut.
        return [pack_of([index], sides=len(batch.fetch(index)))]
    chunks: list[Pass] = []
    for side, sample in enumerate(batch.fetch(index)):
        if len(sample) == depth:
            continue
        cuttable = int(sample.segment_lengths[0])  # not the later samples of a row that came packed
        last = max(depth, min(len(sample) - max_tokens, cuttable))
        before = parent
        for start, stop in pairwise([*range(depth, last, max_tokens), last, len(sample)]):
            past = EarlierPasses(parent=before, chunk=next(numbers))
            chunks.append(Pass(pieces=(Piece(index, side, start, stop),), past=past))
            before = past.chunk
    *chunks, final = chunks
    if not chunks and not depth:
        return [pack_of([index], sides=1)]
    final = replace(final, examples=(index,), past=replace(past, chunk=None))
    return [*map(_preview, chunks), final, *reversed(chunks)]


class TreeWalk:
    """Turns the subtrees of a forest into passes of at most `max_tokens`."""

    def __init__(self, batch: GlobalBatch, forest: Forest, max_tokens: int, rules: Rules) -> None:
        self.batch, self.forest, self.max_tokens, self.rules = batch, forest, max_tokens, rules
        self.new_before = np.append(0, (forest.lengths - forest.shared).cumsum())
        self.chunk_numbers = count()

    def passes(self, tree: Subtree) -> list[Pass]:
        """Depth first, with a list in place of recursion, as a tree may be of any depth."""
        passes: list[Pass] = []
        waiting: list[Pass | tuple[Subtree, int | None]] = [(tree, None)]
        while waiting:
            if isinstance(next_up := waiting.pop(), Pass):
                passes.append(next_up)
                continue
            tree, parent = next_up
            small, large = self._follow_trunk(tree)
            trunk = self._trunk_passes(tree, [*small, *large], parent)
            parent = trunk[-1].chunk if trunk else parent
            passes += map(_preview, trunk)
            passes += self._branch_passes(small, parent)
            waiting += trunk
            if len(large) == 1:  # The trunk ends in an example whose sides are too long as well.
                index, depth = int(self.forest.indices[large[0].low]), large[0].depth
                passes += plan_long_example(
                    self.batch, index, self.max_tokens, self.chunk_numbers, depth, parent
                )
            else:
                waiting += [(branch, parent) for branch in large]
        return passes

    def _follow_trunk(self, tree: Subtree) -> tuple[list[Subtree], list[Subtree]]:
        """The branches that leave the trunk: those that fit a forward, and those that do not.

        The trunk goes on for as long as exactly one branch is too large.
        """
        small: list[Subtree] = []
        while tree.high - tree.low > 1:
            shared = self.forest.shared[tree.low + 1 : tree.high]
            fork = int(shared.min())
            edges = [tree.low, *(tree.low + 1 + np.flatnonzero(shared == fork)).tolist(), tree.high]
            large: list[Subtree] = []
            for low, high in pairwise(edges):
                branch = Subtree(low, high, fork)
                (small if self._size(branch) <= self.max_tokens else large).append(branch)
            if len(large) != 1:
                return small, large
            (tree,) = large
        length, stem = int(self.forest.lengths[tree.low]), int(self.forest.stems[tree.low])
        rest = tree._replace(depth=max(tree.depth, min(stem, length - self.max_tokens)))
        return ([*small, rest], []) if self._size(rest) <= self.max_tokens else (small, [rest])

    def _size(self, tree: Subtree) -> float:
        """Its distinct tokens, or more if its copies would fill a forward sooner than they do."""
        low, high, depth = tree
        tokens = self.forest.lengths[low] - depth + self.new_before[high] - self.new_before[low + 1]
        if tokens > self.max_tokens:
            return float(tokens)
        beyond = self.batch.lengths[self.forest.indices[low:high]] - self.rules.sides * depth
        copies = np.minimum(self.forest.copies[low:high], beyond).sum()
        return float(max(tokens, copies / COPIES_PER_TOKEN))

    def _trunk_passes(
        self, tree: Subtree, branches: Sequence[Subtree], parent: int | None
    ) -> list[Pass]:
        """The trunk's chunks, from the top down.

        A chunk's first piece is the whole of it. The others are where examples may have targets: an
        example's last token in the trunk predicts the first of its branch.
        """
        indices = self.forest.indices[tree.low : tree.high]
        leaves_at = np.zeros_like(indices)
        for low, high, depth in branches:
            leaves_at[low - tree.low : high - tree.low] = depth
        ends_here = self.forest.lengths[tree.low : tree.high] == leaves_at
        first_loss = np.array([_first_loss(self.batch.fetch(index)) for index in indices.tolist()])
        deepest, sides = int(leaves_at.argmax()), range(self.rules.sides)
        passes, start = [], tree.depth
        while start < leaves_at[deepest]:
            stop = self._chunk_end(start, leaves_at, first_loss)
            starts, stops = np.maximum(first_loss, start), np.minimum(leaves_at, stop)
            starts[deepest] = start
            members = sorted(np.flatnonzero(starts < stops), key=lambda n: n != deepest)
            pieces = tuple(
                Piece(int(indices[n]), side, int(starts[n]), int(stops[n]))
                for n in members
                for side in sides
            )
            ending = indices[ends_here & (start < leaves_at) & (leaves_at <= stop)]
            past = EarlierPasses(parent=parent, chunk=next(self.chunk_numbers))
            passes.append(Pass(pieces=pieces, examples=tuple(ending.tolist()), past=past))
            start, parent = stop, past.chunk
        return passes

    def _chunk_end(self, start: int, leaves_at: Ints, first_loss: Ints) -> int:
        """As far as `max_tokens` reach, unless too many examples have targets on the way."""
        length = min(self.max_tokens, int(leaves_at.max()) - start)
        first = np.maximum(first_loss, start)
        while length > 1:
            copies = (np.minimum(leaves_at, start + length) - first).clip(min=0).sum()
            if self.rules.sides * copies <= COPIES_PER_TOKEN * self.max_tokens:
                break
            length //= 2
        return start + length

    def _branch_passes(self, branches: Sequence[Subtree], parent: int | None) -> Iterator[Pass]:
        """Branches that each fit a forward, packed. No later pass needs anything from them."""
        sizes = [self._size(branch) for branch in branches]
        largest_first = sorted(np.flatnonzero(sizes).tolist(), key=lambda n: -sizes[n])
        forwards = int(np.ceil(sum(sizes) / self.max_tokens))
        for packed in fill_bins(largest_first, sizes, forwards, self.max_tokens):
            depths = {
                index: depth
                for low, high, depth in (branches[number] for number in packed)
                for index in self.forest.indices[low:high][
                    self.forest.lengths[low:high] > depth
                ].tolist()
            }
            if not any(depths.values()):
                yield pack_of(depths, self.rules.sides)
                continue
            pieces = tuple(
                Piece(index, side, depth)
                for index, depth in depths.items()
                for side, sample in enumerate(self.batch.fetch(index))
                if len(sample) > depth
            )
            yield Pass(pieces=pieces, examples=tuple(depths), past=EarlierPasses(parent=parent))


def _preview(chunk: Pass) -> Pass:
    return replace(chunk, purpose=Purpose.PREVIEW)


def _stem(example: Example) -> Ints:
    """What another example must match to share a token: its key and position, in one number."""
    first, *others = (
        (side.positions[0, : side.segment_lengths[0]] << 32) + side.keys[: side.segment_lengths[0]]
        for side in example
    )
    stem: Ints = first[: min((common_prefix(first, other) for other in others), default=None)]
    return stem


def _images(example: Example, stem: int) -> list[ImageRef]:
    first, *others = example
    return [*first.images, *(x for side in others for x in side.images if x.start >= stem)]


def _first_loss(example: Example) -> int:
    """The first token that predicts a target."""
    return min(int((side.labels != IGNORE_INDEX).argmax()) for side in example) - 1
