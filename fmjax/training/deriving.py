"""Choose the crosses and grow the trees of `fmjax.data.derived`, from training rows."""

from itertools import combinations
from typing import Any, NamedTuple

import numpy as np

from fmjax.data.categories import Category
from fmjax.data.derived import MAX_DEPTH, Crosses, Leaves, cross_keys, slot_codes, tree_inputs
from fmjax.data.encoder import TableEncoder
from fmjax.data.encoding import Encoder
from fmjax.data.numbers import Curve
from fmjax.rows import Rows

SAMPLE_ROWS, SAMPLE_CELLS = 100_000, 2**24  # at most, of the rows that crosses and trees come from
CROSSED_SLOTS = {2: 24, 3: 10}  # the categories with most levels are tried in pairs and in triples
MAX_CROSSES = 32  # of each order
MAX_COMBINATIONS = 2**17  # of each order, over all the outputs
NOVELTY = 1.05  # a cross must have so many times the combinations of any of its parts
MAX_OWN_SLOTS = 2000  # for the commonest features of sparse rows that show no fields
SMOOTHING = 30  # rows of the overall mean, in the mean gradient of a category
TREE_ROWS = 8000  # at most, that one tree is grown on


class Slots(NamedTuple):
    """How crosses and trees see the encoder's features.

    Attributes:
        of_feature: [features], the slot of each.
        scores: [features], 1 for a value that trees read as it is, and else 0.
        learnt: the slots in which trees read each feature as its mean gradient.
        single: the slots that hold one category of a row, and so can be crossed.
    """

    of_feature: np.ndarray
    scores: np.ndarray
    learnt: list[int]
    single: list[int]

    @property
    def size(self) -> int:
        return int(self.of_feature.max()) + 1


def slots_of(encoder: Encoder, rows: Rows) -> Slots:
    slots, scores = np.zeros(encoder.features, np.int32), np.zeros(encoder.features, np.float32)
    learnt, single = [], []
    if isinstance(encoder, TableEncoder):
        used = 1  # slot 0 is for the features that nothing reads
        for offset, part in zip(encoder.offsets, encoder.parts, strict=True):
            own = slice(offset, offset + part.size)
            if isinstance(part, Curve):  # its number has a slot already
                own = slice(at := offset + (len(part.knots) + 1) // 2, at + part.missing)
            if not isinstance(part, Category):
                scores[own], slots[own] = 1, used + np.arange(own.stop - own.start)
                used += int(own.stop - own.start)
            elif part.part != "exact":
                learnt.append(used)
                single += [used] * (not part.delimiter)
                slots[own], used = used, used + 1
    elif encoder.field_of is not None:
        slots, sizes = encoder.fields, np.bincount(encoder.fields)
        learnt = single = np.flatnonzero(sizes > 1).tolist()
        scores[sizes[slots] == 1] = 1
    else:
        common = np.argsort(-rows.counts(None), kind="stable")[:MAX_OWN_SLOTS]
        slots[common], scores[common] = np.arange(1, len(common) + 1), 1
    return Slots(slots, scores, learnt, single)


def sample_rows(weight: np.ndarray, slots: Slots, seed: int) -> np.ndarray:
    """The numbers of some rows that have weight, in order."""
    rows, most = np.flatnonzero(weight), min(SAMPLE_ROWS, max(SAMPLE_CELLS // slots.size, 1000))
    return np.sort(np.random.default_rng(seed).permutation(rows)[:most])


def choose_crosses(rows: Rows, slots: Slots, order: int, outputs: int) -> Crosses | None:
    """The crosses of `order` slots with the most combinations that recur. No label is read."""
    codes = np.asfortranarray(slot_codes(rows, slots.of_feature, slots.size))
    found: dict[tuple[int, ...], tuple[int, np.ndarray]] = {}

    def seen(members: tuple[int, ...]) -> tuple[int, np.ndarray]:
        """(the number of combinations, those that occur twice)."""
        if members not in found:
            keys, counts = np.unique(cross_keys(codes, members), return_counts=True)
            found[members] = len(keys), keys[counts > 1]
        return found[members]

    widest = sorted(slots.single, key=lambda slot: -seen((slot,))[0])[: CROSSED_SLOTS[order]]
    novel = [
        members
        for members in combinations(sorted(widest), order)
        if seen(members)[0] > NOVELTY * max(seen(m)[0] for m in combinations(members, order - 1))
    ]
    chosen: list[tuple[int, ...]] = []
    room = MAX_COMBINATIONS // outputs
    for members in sorted(novel, key=lambda members: -len(seen(members)[1])):
        if 0 < len(seen(members)[1]) <= room and len(chosen) < MAX_CROSSES:
            chosen.append(members)
            room -= len(seen(members)[1])
    keys = [seen(members)[1] for members in chosen]
    return Crosses(slots.of_feature, list(map(list, chosen)), keys) if chosen else None


class Forest(NamedTuple):
    """How to grow trees, each on the residuals of those before.

    Attributes:
        leaves, leaf_rows: the most leaves of a tree, and the fewest rows in one.
        level_rows: a category with fewer rows reads as the average one.
        rate: the share of a tree's fit that is taken from the residuals.
        input_share: of the inputs, that each split chooses among.
        value: of a leaf's entry in a row.
    """

    trees: int
    leaves: int
    leaf_rows: int
    level_rows: int
    rate: float
    input_share: float
    value: float

    def grow(
        self, rows: Rows, gradients: np.ndarray, weight: np.ndarray, slots: Slots, seed: int
    ) -> Leaves:
        """`gradients` are [rows, outputs], of the loss at the best constant."""
        from sklearn.tree import DecisionTreeRegressor

        weight = weight / min(weight.mean(), 1)
        residuals = gradients - np.average(gradients, 0, weight)[None]
        scores = self._scores(rows, residuals, weight, slots)
        x, rng = (
            tree_inputs(rows, slots.of_feature, scores, slots.size),
            np.random.default_rng(seed),
        )
        varying = np.flatnonzero(np.ptp(x, 0)) if np.ptp(x, 0).any() else np.zeros(1, int)
        x, shape = np.ascontiguousarray(x[:, varying]), (self.trees, 2 * self.leaves - 1)
        inputs, thresholds = np.zeros(shape, np.int32), np.zeros(shape, np.float32)
        children = np.zeros((*shape, 2), np.int32)
        for i in range(self.trees):
            some = rng.choice(len(x), max(min(TREE_ROWS, len(x) * 3 // 5), 1), replace=False)
            grower = DecisionTreeRegressor(
                max_depth=MAX_DEPTH,
                max_leaf_nodes=self.leaves,
                min_samples_leaf=self.leaf_rows,
                max_features=self.input_share,
                random_state=rng.integers(2**31),
            )
            tree: Any = grower.fit(x[some], residuals[some], weight[some], False).tree_
            nodes, is_leaf = np.arange(tree.node_count), tree.children_left < 0
            inputs[i, nodes] = varying[np.maximum(tree.feature, 0)]
            thresholds[i, nodes] = tree.threshold
            for side, child in enumerate([tree.children_left, tree.children_right]):
                children[i, nodes, side] = np.where(is_leaf, nodes, child)
            leaves = grower.apply(x, False)
            totals = np.bincount(leaves, weight) + 5  # a small leaf's mean is shrunk
            for output in residuals.T:
                output -= self.rate * (np.bincount(leaves, weight * output) / totals)[leaves]
        return Leaves(slots.of_feature, scores, inputs, thresholds, children, self.value)

    def _scores(
        self, rows: Rows, residuals: np.ndarray, weight: np.ndarray, slots: Slots
    ) -> np.ndarray:
        """[directions, features]. Several outputs' means are cut down to two principal axes."""
        matrix, counts = rows.to_sparse(), rows.counts(weight)
        means = matrix.T @ (residuals * weight[:, None])
        means *= ((counts >= self.level_rows) / (counts + SMOOTHING))[:, None]
        scores = np.zeros((min(residuals.shape[1], 2), len(counts)), np.float32)
        scores[0] = slots.scores
        for slot in slots.learnt:
            own = np.flatnonzero(slots.of_feature == slot)
            axes = np.linalg.svd(means[own] * counts[own, None] ** 0.5, full_matrices=False)[2][:2]
            scores[: len(axes), own] = axes @ means[own].T
        return scores
