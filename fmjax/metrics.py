"""Metrics of raw scores: (scores, targets, weights or None) → a float, in float64 on the host."""

import logging

import numpy as np
from numpy.typing import ArrayLike

from fmjax.errors import InputError

Weight = ArrayLike | None


def rmse(scores: ArrayLike, y: ArrayLike, weight: Weight = None) -> float:
    """Compute the root mean squared error.

    Args:
        scores: [rows] predictions.
        y: [rows] targets.
        weight: [rows] sample weights, or None for ones.

    Returns:
        The error, in the targets' units.
    """
    s, y = _floats(scores, y)
    return _mean((s - y) ** 2, weight) ** 0.5


def mae(scores: ArrayLike, y: ArrayLike, weight: Weight = None) -> float:
    """Compute the mean absolute error.

    Args:
        scores: [rows] predictions.
        y: [rows] targets.
        weight: [rows] sample weights, or None for ones.

    Returns:
        The error, in the targets' units.
    """
    s, y = _floats(scores, y)
    return _mean(abs(s - y), weight)


def log_loss(scores: ArrayLike, y: ArrayLike, weight: Weight = None) -> float:
    """Compute the mean binary cross-entropy.

    Args:
        scores: [rows] logits.
        y: [rows] of any two labels, of which the greater is the positive one; or probabilities.
        weight: [rows] sample weights, or None for ones.

    Returns:
        The loss, in nats.
    """
    s, y = _floats(scores, _positives(y))
    return _mean(np.maximum(s, 0) + np.log1p(np.exp(-abs(s))) - y * s, weight)


def accuracy(scores: ArrayLike, y: ArrayLike, weight: Weight = None) -> float:
    """Compute the share of rows whose logit is on the side of their label.

    Args:
        scores: [rows] logits.
        y: [rows] of any two labels, of which the greater is the positive one.
        weight: [rows] sample weights, or None for ones.

    Returns:
        A number from 0 to 1.
    """
    s, y = _floats(scores, _positives(y))
    return _mean((s > 0) == (y > 0.5), weight)


def auc(scores: ArrayLike, y: ArrayLike, weight: Weight = None) -> float:
    """Compute the area under the ROC curve.

    Args:
        scores: [rows] scores, on any scale.
        y: [rows] of any two labels, of which the greater is the positive one.
        weight: [rows] sample weights, or None for ones.

    Returns:
        The probability that a positive row outscores a negative one, where a tie counts ½. It is
        NaN if there is only one class.
    """
    s, y = _floats(scores, _positives(y))
    order = np.argsort(s)
    s, y = s[order], y[order]
    w = 1.0 if weight is None else np.asarray(weight, np.float64)[order]
    ties = np.flatnonzero(np.diff(s, prepend=-np.inf))
    positive = np.add.reduceat(w * y, ties)
    negative = np.add.reduceat(w * (1 - y), ties)
    pairs = positive.sum() * negative.sum()
    if pairs == 0 or np.isnan(s[-1]):
        cause = "the rows hold only one class" if pairs == 0 else "a score is NaN"
        logging.getLogger("fmjax.metrics").warning("AUC is undefined, because %s", cause)
        return np.nan
    return float(np.sum(positive * (np.cumsum(negative) - negative / 2)) / pairs)


def group_auc(scores: ArrayLike, y: ArrayLike, groups: ArrayLike, weight: Weight = None) -> float:
    """The mean of each group's AUC, weighted by its rows. Zhou et al. (2018), section 6.3.

    Args:
        scores, y, weight: as for `auc`.
        groups: [rows], such as each row's user. A group with only one class is left out.

    Returns:
        A number from 0 to 1, or NaN if no group has both classes.
    """
    s, y = _floats(scores, _positives(y))
    if np.shape(groups) != s.shape:
        raise InputError(f"groups of shape {np.shape(groups)} do not match {len(s)} scores")
    group = np.unique(groups, return_inverse=True)[1]
    order = np.lexsort((s, group))
    s, y, group = s[order], y[order], group[order]
    w = 1.0 if weight is None else np.asarray(weight, np.float64)[order]
    ties = np.flatnonzero(np.append(True, (s[1:] != s[:-1]) | (group[1:] != group[:-1])))
    positive, negative = (np.add.reduceat(w * share, ties) for share in (y, 1 - y))
    group = group[ties]
    positives, negatives = np.bincount(group, positive), np.bincount(group, negative)
    below = np.cumsum(negative) - negative / 2 - (np.cumsum(negatives) - negatives)[group]
    both = (positives > 0) & (negatives > 0)
    if not both.any() or np.isnan(s).any():
        return np.nan
    each = np.bincount(group, positive * below)[both] / (positives * negatives)[both]
    return _mean(each, (positives + negatives)[both])


def multiclass_log_loss(scores: ArrayLike, y: ArrayLike, weight: Weight = None) -> float:
    """Compute the mean cross-entropy of several classes.

    Args:
        scores: [rows, classes] logits.
        y: [rows] class numbers, from 0.
        weight: [rows] sample weights, or None for ones.

    Returns:
        The loss, in nats.
    """
    s = np.asarray(scores, np.float64)
    s = s - s.max(1, keepdims=True)
    own = s[np.arange(len(s)), np.asarray(y, int)]
    return _mean(np.log(np.exp(s).sum(1)) - own, weight)


def multiclass_accuracy(scores: ArrayLike, y: ArrayLike, weight: Weight = None) -> float:
    """Compute the share of rows whose own class has the highest score.

    Args:
        scores: [rows, classes] scores.
        y: [rows] class numbers, from 0.
        weight: [rows] sample weights, or None for ones.

    Returns:
        A number from 0 to 1.
    """
    return _mean(np.argmax(scores, 1) == np.asarray(y), weight)


def _positives(y: ArrayLike) -> np.ndarray:
    """Targets from 0 to 1. Of any other two labels, the one that sorts last is positive."""
    labels = np.asarray(y)
    numeric = labels.dtype.kind in "biuf"
    if not labels.size or (numeric and 0 <= labels.min() <= labels.max() <= 1):
        return labels
    distinct = np.unique(labels)
    if len(distinct) == 2 and distinct[1] == distinct[1]:
        return labels == distinct[1]
    if distinct.tolist() == [-1]:
        return labels > 0
    raise InputError(f"a binary metric needs two labels, not {str(distinct.tolist())[:100]}")


def _floats(scores: ArrayLike, y: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
    s = np.asarray(scores, np.float64)
    targets = np.asarray(y, np.float64)
    if targets.ndim != 1 or s.shape != targets.shape or not len(s):
        raise InputError(f"scores of shape {s.shape} do not match targets of shape {targets.shape}")
    return s, targets


def _mean(values: np.ndarray, weight: Weight) -> float:
    return float(np.average(values, weights=None if weight is None else np.asarray(weight, float)))


RANKING = ("ndcg", "recall", "precision", "map", "mrr", "hit_rate")
HIGHER_IS_BETTER = {"auc", "group_auc", "accuracy", "coverage", *RANKING}  # `register` adds to it


def sign(name: str) -> int:
    """−1 if a higher value of the metric is better, and else 1. The name may end in `@k`."""
    return -1 if name.partition("@")[0] in HIGHER_IS_BETTER else 1


def ranking(hits: ArrayLike, relevant: ArrayLike) -> dict[str, float]:
    """Compute the ranking metrics at k, as means over the queries.

    Args:
        hits: [queries, k], whether the item in each place is relevant.
        relevant: [queries], how many relevant items there are, in the list or not.

    Returns:
        NDCG, recall, precision, MAP, MRR and hit rate, by name.
    """
    hits, relevant = np.asarray(hits, bool), np.asarray(relevant)
    places = np.arange(1, hits.shape[1] + 1)
    gains = 1 / np.log2(places + 1)
    reachable = np.minimum(relevant, len(places))
    each = [
        hits @ gains / np.cumsum(gains)[reachable - 1],
        hits.sum(1) / relevant,
        hits.mean(1),
        np.sum(hits * np.cumsum(hits, 1) / places, 1) / reachable,
        np.max(hits / places, 1),
        hits.any(1),
    ]
    return {name: float(values.mean()) for name, values in zip(RANKING, each, strict=True)}
