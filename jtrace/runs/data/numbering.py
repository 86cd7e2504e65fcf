"""Telling a wrong numbering of labels from a hard data set, by a few dozen of the model's predictions.

On a hard data set the model is mostly wrong, but no other numbering fits it better and the labels rank above chance.
"""

import collections

import numpy as np
from scipy import stats

SAMPLE = 48
_SIGNIFICANCE = 0.005
_HOPELESS_SHARE = 0.1  # of the hits that another numbering gets
_LEAST_LABELS = 3  # fewer could be classes that the model confuses with their neighbours
# Only with many classes and many labels does a weak model stand out from chance in so small a sample.
_MANY_CLASSES, _MANY_LABELS = 100, 20


def _beats(hits: np.ndarray, other_hits: np.ndarray) -> bool:
    """The sign test on the examples where only one of the two is right."""
    wins, losses = (hits & ~other_hits).sum(), (other_hits & ~hits).sum()
    return bool(stats.binom.sf(wins - 1, wins + losses, 0.5) < _SIGNIFICANCE)


def _hits_of_the_usual(groups: np.ndarray, predictions: np.ndarray) -> np.ndarray:
    """Whether each prediction is the commonest one among the other examples of its group."""
    hits = []
    for index, prediction in enumerate(predictions):
        others = collections.Counter(np.delete(predictions, index)[np.delete(groups, index) == groups[index]])
        hits.append(bool(others) and others.most_common(1)[0][0] == prediction)
    return np.array(hits)


def _ranks_above_chance(labels: np.ndarray, ranks: np.ndarray, classes: int) -> bool:
    """Fisher's test. Examples of one class are alike, so each class counts once."""
    surprise = -np.log((ranks - 0.5) / classes)
    by_label = [surprise[labels == label].mean() for label in np.unique(labels)]
    return bool(stats.gamma.sf(sum(by_label), len(by_label)) < 2 * _SIGNIFICANCE)


def likely_fault(labels: np.ndarray, predictions: np.ndarray, ranks: np.ndarray, classes: int) -> str | None:
    """What seems wrong with the labels, if anything. `ranks` are their places among the model's classes, from 1."""
    hits, distinct = labels == predictions, len(np.unique(labels))

    def fits_far_better(other_hits: np.ndarray) -> bool:
        is_hopeless = hits.sum() <= max(_HOPELESS_SHARE * other_hits.sum(), len(labels) / classes / 2)
        return bool(is_hopeless) and _beats(other_hits, hits)

    if distinct >= _LEAST_LABELS and fits_far_better(labels - 1 == predictions):
        return "They seem to count from 1, and the model counts from 0: subtract 1."
    if distinct >= _LEAST_LABELS and fits_far_better(labels + 1 == predictions):
        return "They seem to be 1 too low, as when the model's class 0 is a background: add 1."
    renumbered, constant = _hits_of_the_usual(labels, predictions), _hits_of_the_usual(0 * labels, predictions)
    if fits_far_better(renumbered) and _beats(renumbered, constant):
        return "The model tells the classes apart, but under other numbers: give class names in place of numbers."
    if classes >= _MANY_CLASSES and distinct >= _MANY_LABELS and not _ranks_above_chance(labels, ranks, classes):
        return (
            "They fit no better than chance, so the model is untrained or they have another numbering, such as the "
            "ids of ImageNet's devkit: give synsets or class names."
        )
    return None
