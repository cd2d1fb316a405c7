"""Gradient sketches are stored as raw float32 rows, so a file can be streamed, and resumed by its length."""

import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

BUCKETS = 65_536
Sketches = NDArray[np.float32]


def folded(sketches: Sketches, buckets: int) -> Sketches:
    """Return smaller sketches of the same gradients, by summing buckets together."""
    if buckets == sketches.shape[-1]:
        return sketches
    return np.asarray(sketches.reshape(*sketches.shape[:-1], -1, buckets).sum(-2))


@dataclass(frozen=True)
class SketchFile:
    """Each sketch is a row of `buckets` floats."""

    path: Path
    buckets: int = BUCKETS

    @property
    def rows(self) -> int:
        return self.path.stat().st_size // (4 * self.buckets) if self.path.exists() else 0

    def append(self, sketch: Sketches) -> None:
        with self.path.open("ab") as file:
            file.write(sketch.astype("<f4").tobytes())

    def cut(self, rows: int) -> None:
        """Truncate the file, or create it if it is missing."""
        self.path.touch()
        os.truncate(self.path, 4 * self.buckets * rows)

    def read(self, start: int, count: int) -> Sketches:
        values = np.fromfile(self.path, "<f4", count * self.buckets, offset=4 * self.buckets * start)
        return values.reshape(count, self.buckets)
