"""Sorting a covariate's distinct values on the executors, so that knots can be taken by rank."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import pyarrow

from nestla.data.spark.parts import Parts, typed_as
from nestla.data.table import Table, sorted_distinct
from nestla.numerics.arrays import Floats

_BUCKET_ROWS = 500_000  # Larger buckets need fewer tasks, and more memory in each.
_FAILED = -1  # This bucket records that some part gave an error.
_BUCKETS = "bucket long, size long, points binary"


class RankedPoints:
    """Sorted distinct points, cached on the executors in buckets that each cover a range of the first coordinate."""

    def __init__(
        self, parts: Parts, values: Callable[[Iterable[Table]], Iterator[Any]], guide: Floats, rows: int
    ) -> None:
        """Sort the points, which `values` yields for each part with shape (n,) or (n, d), or else yields an error.

        `guide` is a sample of the points, whose quantiles bound the buckets.
        """
        shape = self._shape = (-1, *guide.shape[1:])
        leading, count = np.unique(guide.reshape(len(guide), -1)[:, 0]), 2 + rows // _BUCKET_ROWS
        cuts = leading[leading.size * np.arange(1, count) // count]

        def scatter(partition: Iterable[Table]) -> Iterator[Any]:
            for points in values(partition):
                if not isinstance(points, np.ndarray):
                    yield _buckets({_FAILED: np.zeros(shape[1:]).reshape(shape)})
                    continue
                points = sorted_distinct(points)
                slices = np.split(points, np.searchsorted(points.reshape(len(points), -1)[:, 0], cuts))
                yield _buckets({bucket: chunk for bucket, chunk in enumerate(slices) if len(chunk)})

        def merge(table: Any) -> Any:
            points = np.concatenate([np.frombuffer(chunk.as_buffer()) for chunk in table["points"]]).reshape(shape)
            return typed_as(table, _buckets({table["bucket"][0].as_py(): sorted_distinct(points)}))

        scattered = parts.mapped(scatter, _BUCKETS).repartition(count, "bucket")
        self._frame = parts.cached(scattered.groupBy("bucket").applyInArrow(merge, _BUCKETS))
        self._buckets, sizes = np.array(sorted(self._frame.select("bucket", "size").collect())).T
        self._starts, self.is_complete = np.append(0, sizes.cumsum()), _FAILED not in self._buckets

    def __len__(self) -> int:
        return int(self._starts[-1])

    def __getitem__(self, ranks: Any) -> Any:
        """Return the points at these ranks. One Spark job reads only the buckets that hold them."""
        wanted, order = np.unique(np.asarray(ranks) % len(self), return_inverse=True)
        homes, shape = np.searchsorted(self._starts, wanted, "right") - 1, self._shape
        places = {int(self._buckets[home]): wanted[homes == home] - self._starts[home] for home in np.unique(homes)}

        def pick(batches: Iterator[Any]) -> Iterator[Any]:
            for batch in batches:
                for bucket, points in zip(batch["bucket"].to_pylist(), batch["points"], strict=True):
                    yield _buckets({bucket: np.frombuffer(points.as_buffer()).reshape(shape)[places[bucket]]})

        found = sorted(self._frame.where(self._frame.bucket.isin(*places)).mapInArrow(pick, _BUCKETS).collect())
        return np.concatenate([np.frombuffer(row.points) for row in found]).reshape(shape)[order]


def _buckets(points: dict[int, Floats]) -> Any:
    sizes, packed = list(map(len, points.values())), [each.tobytes() for each in points.values()]
    return pyarrow.record_batch({"bucket": list(points), "size": sizes, "points": packed})
