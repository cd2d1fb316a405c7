"""The influence estimators: dot, GAS, TracIn, TRAK, and TracIn for Adam.

They read the sketches one step at a time, and score them against several targets at once.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from offleash.records.sketches import Sketches, folded
from offleash.tracing.rollout_table import Labels, Values

ESTIMATORS = ("dot", "gas", "tracin", "trak", "adam")
TRAK_BUCKETS = 4096
"""The TRAK-style estimator folds the sketches to this size when there are too many to hold in memory."""
_MOST_FLOATS_HELD, _RIDGE, _CHUNK = 2**27, 0.1, 512


class Block(NamedTuple):
    """One step's sketches, its learning rate, and the checkpoint that stands in for it."""

    sketches: Sketches
    lr: float
    checkpoint: int
    clip_factor: float = 1.0
    """Clipping multiplied the step's gradient by this."""


Blocks = Callable[[], Iterable[Block]]


def in_form(sketches: Sketches, form: str, groups: Labels, advantages: Values) -> Sketches:
    """Return the sketches weighted by advantage, centred within each group, or unchanged, as `form` says."""
    if form == "weighted":
        return sketches * advantages[:, None].astype(np.float32)
    if form == "centred":
        sketches = sketches.copy()
        for group in np.unique(groups):
            sketches[groups == group] -= sketches[groups == group].mean(0, dtype=np.float64)
    return sketches


def estimate(
    blocks: Blocks, targets: Mapping[int, Sketches], for_adam: Mapping[int, Sketches] | None = None
) -> tuple[dict[str, Values], Values]:
    """Return each estimator's scores, with shape [sketches, targets], and each sketch's norm.

    `targets` maps each checkpoint to the targets' sketches at that checkpoint, and `for_adam` to the same over
    Adam's denominator.
    """
    final = targets[max(targets)]
    parts = [
        (
            _dots(each.sketches, final),
            each.lr * _dots(each.sketches, targets[each.checkpoint]),
            _norms(each.sketches),
        )
        for each in blocks()
    ]
    dot, tracin, sizes = (np.concatenate(column) for column in zip(*parts, strict=True))
    scale = np.outer(sizes, _norms(final))
    gas = np.divide(dot, scale, out=np.zeros_like(dot), where=scale > 0)
    trak = _trak(blocks, final, sizes > 0) if sizes.any() else dot
    scores = {"dot": dot, "gas": gas, "tracin": tracin, "trak": trak}
    if for_adam:
        scores["adam"] = np.concatenate(
            [
                each.lr * each.clip_factor * _dots(each.sketches, for_adam[each.checkpoint])
                for each in blocks()
            ]
        )
    return scores, sizes


def is_folded_for_trak(rows: int, buckets: int) -> bool:
    return buckets > TRAK_BUCKETS and not _fits(rows, buckets)


def _fits(rows: int, buckets: int) -> bool:
    return rows <= min(buckets, TRAK_BUCKETS, _MOST_FLOATS_HELD // buckets)


def _trak(blocks: Blocks, targets: Sketches, nonzero: "np.ndarray") -> Values:
    """Return (ΦΦᵀ + λI)⁻¹Φt with λ = 0.1·‖Φ‖²/d. For many rows, use the equal form Φ(ΦᵀΦ + λI)⁻¹t."""
    width = targets.shape[1]
    if _fits(int(nonzero.sum()), width):
        held = np.concatenate([each.sketches[_norms(each.sketches) > 0] for each in blocks()])
        columns = (held[:, at : at + _CHUNK].astype(float) for at in range(0, width, _CHUNK))
        scores = np.zeros((len(nonzero), len(targets)))
        scores[nonzero] = _ridge_solve((each @ each.T for each in columns), width, _dots(held, targets))
        return scores
    width = min(width, TRAK_BUCKETS)
    whitened = _ridge_solve(
        (each.T @ each for each in _batches(blocks, width)), width, folded(targets, width).T
    )
    return np.concatenate([each @ whitened for each in _batches(blocks, width)])


def _ridge_solve(squares: Iterator[Values], buckets: int, right: "np.ndarray") -> Values:
    """Add up the parts of a Gram matrix, add the ridge to its diagonal, and solve for `right`."""
    matrix = next(squares)
    for square in squares:
        matrix += square
    matrix[np.diag_indices_from(matrix)] += _RIDGE * matrix.trace() / buckets
    return np.linalg.solve(matrix, right)


def _batches(blocks: Blocks, buckets: int) -> Iterator[Values]:
    batch: list[Sketches] = []
    for block in blocks():
        if sum(map(len, batch)) >= _CHUNK:
            yield np.concatenate(batch, dtype=float)
            batch = []
        batch.append(folded(block.sketches, buckets))
    yield np.concatenate(batch, dtype=float)


def _dots(sketches: Sketches, targets: Sketches) -> Values:
    wide = targets.astype(float).T
    return np.concatenate([sketches[at : at + _CHUNK] @ wide for at in range(0, len(sketches), _CHUNK)])


def _norms(sketches: Sketches) -> Values:
    return np.asarray(np.sqrt(np.einsum("nd,nd->n", sketches, sketches, dtype=float)))
