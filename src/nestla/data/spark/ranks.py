"""Sorting covariates' distinct values on the executors, so that knots can be taken by rank."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow

from nestla.data.spark.parts import Parts, Values, typed_as
from nestla.data.table import Table, sorted_distinct
from nestla.numerics.arrays import Floats, Ints

_BUCKET_ROWS = 500_000  # Larger buckets need fewer tasks, and more memory in each.
_BUCKETS = "bucket long, size long, points binary"


class Sort(NamedTuple):
    """A question whose answer is the sorted distinct points, or None if some part gave an error."""

    values: Values  # These are each part's points, of shape (n,) or (n, d), or an error.
    guide: Floats  # This is a sample of the points, whose quantiles bound the buckets.


class RankedPoints:
    """Sorted distinct points, cached on the executors in buckets that each cover a range of the first coordinate."""

    def __init__(self, frame: Any, buckets: Ints, sizes: Ints, shape: tuple[int, ...]) -> None:
        self._frame, self._buckets, self._starts, self._shape = frame, buckets, np.append(0, sizes.cumsum()), shape
        self._read: dict[bytes, Floats] = {}  # A job that shares its passes asks for the same ranks again.

    def __len__(self) -> int:
        return int(self._starts[-1])

    def __getitem__(self, ranks: Any) -> Any:
        wanted, order = np.unique(np.asarray(ranks) % len(self), return_inverse=True)
        if (key := wanted.tobytes()) not in self._read:
            self._read[key] = self._at(wanted)
        return self._read[key][order]

    def _at(self, ranks: Ints) -> Floats:
        """Return the points at increasing ranks. One Spark job reads only the buckets that hold them."""
        homes, shape = np.searchsorted(self._starts, ranks, "right") - 1, self._shape
        places = {int(self._buckets[home]): ranks[homes == home] - self._starts[home] for home in np.unique(homes)}

        def pick(batches: Iterator[Any]) -> Iterator[Any]:
            for batch in batches:
                for bucket, points in zip(batch["bucket"].to_pylist(), batch["points"], strict=True):
                    yield _buckets({bucket: np.frombuffer(points.as_buffer()).reshape(shape)[places[bucket]]})

        found = sorted(self._frame.where(self._frame.bucket.isin(*places)).mapInArrow(pick, _BUCKETS).collect())
        return np.concatenate([np.frombuffer(row.points) for row in found]).reshape(shape)


def ranked(parts: Parts, sorts: Sequence[Sort]) -> list[RankedPoints | None]:
    """Answer all of the sorts with one pass and one shuffle."""
    count = 2 + len(parts) // _BUCKET_ROWS
    width = count + 1  # Each sort has a run of buckets, of which the last records that some part gave an error.
    functions, shapes = [sort.values for sort in sorts], [(-1, *sort.guide.shape[1:]) for sort in sorts]
    guides = (np.unique(_leading(sort.guide)) for sort in sorts)
    cuts = [guide[guide.size * np.arange(1, count) // count] for guide in guides]

    def scatter(partition: Iterable[Table]) -> Iterator[Any]:
        for part in partition:
            for index, values in enumerate(functions):
                for points in values([part]):
                    if not isinstance(points, np.ndarray):
                        yield _buckets({index * width + count: np.zeros((1, *shapes[index][1:]))})
                        continue
                    points = sorted_distinct(points)
                    slices = np.split(points, np.searchsorted(_leading(points), cuts[index]))
                    yield _buckets({bucket: chunk for bucket, chunk in enumerate(slices, index * width) if len(chunk)})

    def merge(table: Any) -> Any:
        bucket = table["bucket"][0].as_py()
        points = np.concatenate([np.frombuffer(chunk.as_buffer()) for chunk in table["points"]])
        return typed_as(table, _buckets({bucket: sorted_distinct(points.reshape(shapes[bucket // width]))}))

    scattered = parts.mapped(scatter, _BUCKETS).repartition(count, "bucket")
    frame = parts.cached(scattered.groupBy("bucket").applyInArrow(merge, _BUCKETS))
    buckets, sizes = np.array(sorted(frame.select("bucket", "size").collect())).T
    owned = buckets // width == np.arange(len(sorts))[:, None]
    return [
        None if buckets[own][-1] % width == count else RankedPoints(frame, buckets[own], sizes[own], shape)
        for own, shape in zip(owned, shapes, strict=True)
    ]


def _leading(points: Floats) -> Floats:
    return points.reshape(len(points), -1)[:, 0]


def _buckets(points: dict[int, Floats]) -> Any:
    sizes, packed = list(map(len, points.values())), [each.tobytes() for each in points.values()]
    return pyarrow.record_batch({"bucket": list(points), "size": sizes, "points": packed})
