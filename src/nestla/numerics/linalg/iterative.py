"""An iterative stand-in for the sparse factor, for crossed factors whose factor would fill in.

The largest set of unlinked coefficients, usually the levels of one factor, is eliminated exactly. That leaves a Schur
complement M, which is scaled to a unit diagonal and known only by its products:

    A = LDLᵀ,    L = diag(1 / scale) [[I, 0], [Cᵀ, I]],    D = diag(I, M),    M = F - CᵀC.

In a well-linked design M is nearly the identity (Ghosh, Hastie and Owen 2022), so conjugate gradients need about ten
steps. The log determinant and the selected inverse are exact for M = I, and only the remainder is estimated from fixed
random probes (Kündig and Sigrist 2025). A constant can move from one factor to another at little cost, so M has a small
eigenvalue for each. Those directions are left out of the probes and taken exactly, as in Hutch++ (Meyer et al. 2021).
"""

from collections.abc import Callable, Iterator
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from scipy import sparse

from nestla.numerics.arrays import Floats, Ints
from nestla.numerics.linalg import krylov
from nestla.numerics.linalg.cholesky import NotPositiveDefinite
from nestla.numerics.linalg.elimination import bucket, inverse_permutation
from nestla.numerics.linalg.entries import add_row_products, symmetric_product
from nestla.numerics.linalg.lanes import LANES, axpy
from nestla.numerics.runtime.kernel import inlined, kernel
from nestla.numerics.runtime.threads import parallel_map

# The columns that go through the iteration together. A row of them is one line of the cache.
_BATCH = 2 * LANES
# The product is compiled for these numbers of columns, and others are padded.
_WIDTHS = 1, LANES, _BATCH
# At most this many columns of the first batch are exact directions, and the rest are probes.
_MOST_EXACT = 4
# The probes' sd in a variance parameter, in its standard errors. Half of any such sd takes four times the probes.
_PARAMETER_ERROR = 0.02
# Their sd in the log determinant.
_LOG_DET_ERROR = 0.2
# Their sd, relative to a standard error, for the coefficient whose first probes show the most.
_STANDARD_ERROR_ERROR = 0.01
# More batches would meet those errors in sparser designs. The first limit is paid at every step of a search.
_MOST_BATCHES, _MOST_BATCHES_FOR_ENTRIES = 16, 256
# A product is split between threads from this many entries. With fewer, waking one costs more than it saves.
_THREADED_ENTRIES = 100_000
# Larger batches of entries make fewer calls, and take more memory.
_BATCH_ENTRIES = 2**16
# A factorisation and its selected inverse cost about as much as this many flops of a sparse factor, for each entry.
_FLOPS_PER_ENTRY = 3_000


class IterativeAnalysis:
    """The split of a pattern into the unlinked coefficients, which come first, and the rest.

    The pattern lists each entry of the lower triangle once, sorted by column, and has the whole diagonal.
    """

    def __init__(self, size: int, rows: Ints, cols: Ints) -> None:
        self.size, self.rows, self.cols, self.flops = size, rows, cols, float(_FLOPS_PER_ENTRY * rows.size)
        colours = np.zeros(size, dtype=np.int64)
        _colour(rows, cols, np.zeros_like(colours), colours)
        largest = np.argsort(-np.bincount(colours), kind="stable")
        is_rest = colours != largest[0]
        self.order, self.edge = np.argsort(is_rest, kind="stable"), size - int(is_rest.sum())
        self.place = inverse_permutation(self.order)
        self.indicators = colours[is_rest, None] == largest[1 : 1 + _MOST_EXACT]  # of the other factors' levels
        self.diagonal = np.flatnonzero(rows == cols)[self.order]

        ends = self.place[rows], self.place[cols]
        low, high = np.minimum(*ends), np.maximum(*ends) - self.edge
        self.within = np.flatnonzero((low >= self.edge) & (rows != cols))  # the entries of F beside its diagonal
        self.within_rows, self.within_cols = high[self.within], low[self.within] - self.edge
        between = np.flatnonzero((low < self.edge) & (high >= 0))
        indptr, by_row = bucket(low[between], self.edge)
        self.between = between[by_row]  # the entries of C
        self.indptr, self.indices = indptr.astype(np.int32), high[self.between].astype(np.int32)
        is_threaded = between.size > _THREADED_ENTRIES
        halfway = [int(np.searchsorted(indptr, between.size // 2))] * is_threaded
        self.parts = list(pairwise([0, *halfway, self.edge]))

    def factorise(self, values: Floats) -> "IterativeFactor":
        return IterativeFactor(self, values)


class _Probed(NamedTuple):
    """A batch of columns Z, with what the Lanczos process gives for them."""

    columns: Floats
    whitened: Floats  # M^(-1/2) Z
    exact: int  # how many of the first columns are exact directions
    remainders: Floats  # zᵀ(log M - M + I)z. The part that is taken off has no trace, and most of the noise.
    needed: float  # how many probes the search for θ needs


class IterativeFactor:
    """The factorisation A = LDLᵀ of a matrix that is given by its values on the analysed pattern."""

    def __init__(self, analysis: IterativeAnalysis, values: Floats) -> None:
        self.analysis, edge = analysis, analysis.edge
        diagonal, links = values[analysis.diagonal], np.empty(analysis.between.size)
        self._scale, self._own = diagonal.copy(), diagonal[edge:]
        if not _eliminate(analysis.indptr, analysis.indices, analysis.between, values, self._scale, links):
            raise NotPositiveDefinite
        rest = self._scale[edge:]
        self._links = sparse.csr_array((links, analysis.indices, analysis.indptr), (edge, rest.size))
        self._own = (self._own * rest**2)[:, None]
        self._within = values[analysis.within] * rest[analysis.within_rows] * rest[analysis.within_cols]

    def forward(self, right: Floats) -> Floats:
        """Return L⁻¹ times a vector, (size,), or a matrix, (size, k)."""
        x, edge = np.ascontiguousarray((right[self.analysis.order].T * self._scale).T), self.analysis.edge
        x[edge:] -= self._links.T @ x[:edge]
        return x

    def backward(self, right: Floats) -> Floats:
        """Return L⁻ᵀ times a vector or a matrix."""
        x, edge = right.copy(), self.analysis.edge
        x[:edge] -= self._links @ x[edge:]
        return (x.T * self._scale).T.take(self.analysis.place, axis=0)

    def divide(self, right: Floats) -> Floats:
        """Return D⁻¹ times a vector or a matrix."""
        return self._on_rest(lambda batch: krylov.solve(self.multiply, batch), right)

    def divide_by_root(self, right: Floats) -> Floats:
        """Return the symmetric root of D⁻¹ times a vector or a matrix."""
        return self._on_rest(lambda batch: krylov.Lanczos(self.multiply, batch).apply(_inverse_root), right)

    def multiply(self, x: Floats) -> Floats:
        """Return M times a matrix with one of the `_WIDTHS`."""
        analysis, links, count = self.analysis, self._links, x.shape[1]

        def share(part: tuple[int, int]) -> Floats:
            product = np.zeros(x.shape) if part[0] else self._own * x
            # Unsigned indices spare a test for negative ones.
            starts, indices = analysis.indptr[part[0] : part[1] + 1].view(np.uint32), analysis.indices.view(np.uint32)
            _subtract_gram(starts, indices, links.data, x.ravel(), count, product.ravel())
            return product

        product, *others = parallel_map(share, analysis.parts)
        if self._within.size:
            others.append(symmetric_product(analysis.within_rows, analysis.within_cols, self._within, x, len(x)))
        return sum(others, product)

    @property
    def log_det(self) -> float:
        remainder = sum(weights @ probed.remainders for probed, weights in self._for_search)
        return float(remainder - 2 * np.log(self._scale).sum())

    def inverse_on_pattern(self, middle: Floats | None = None) -> Floats:
        """Return the entries of A⁻¹ on the pattern of A, closely enough for traces."""
        assert middle is None  # no columns are appended
        analysis, links, entries = self.analysis, self._links, np.zeros(self.analysis.rows.size)
        entries[analysis.diagonal] = 1
        _invert_links(links.indptr, links.data, analysis.between, analysis.diagonal, entries)
        return self._corrected(entries, analysis.rows, analysis.cols, iter(self._for_search))

    def inverse_at(self, rows: Ints, cols: Ints, middle: Floats | None = None) -> Floats:
        """Return any entries of A⁻¹, closely enough for each standard error."""
        assert middle is None
        analysis, entries = self.analysis, np.zeros(rows.size)
        first, rest = sparse.eye_array(analysis.edge), sparse.eye_array(analysis.size - analysis.edge)
        root = sparse.block_array([[first, -self._links], [None, rest]], format="csr")[analysis.place]
        for start in range(0, rows.size, _BATCH_ENTRIES):
            some = slice(start, start + _BATCH_ENTRIES)
            entries[some] = root[rows[some]].multiply(root[cols[some]]).sum(axis=1)
        columns, whitened, exact, _, _ = self._first
        errors = self._spread(whitened[:, exact:] - columns[:, exact:]) / self._scale[analysis.place, None]
        needed = np.square(errors).mean(axis=1).max() / _STANDARD_ERROR_ERROR**2
        return self._corrected(entries, rows, cols, self._weighted(needed, _MOST_BATCHES_FOR_ENTRIES))

    def _corrected(self, entries: Floats, rows: Ints, cols: Ints, batches: Iterator[tuple[_Probed, Floats]]) -> Floats:
        """Return entries of the inverse, from those of the scaled inverse with M = I."""
        scale = self._scale[self.analysis.place]
        entries *= scale[rows] * scale[cols]
        for probed, weights in batches:
            both = self._spread(np.hstack([probed.whitened, probed.columns]))
            add_row_products(rows, cols, both, both * np.append(weights, -weights), entries)
        return entries

    def _spread(self, of_rest: Floats) -> Floats:
        return self.backward(np.vstack([np.zeros((self.analysis.edge, of_rest.shape[1])), of_rest]))

    def _on_rest(self, function: Callable[[Floats], Floats], right: Floats) -> Floats:
        x = right.reshape(len(right), right.size // len(right)).copy()
        rest = x[self.analysis.edge :]
        for start in range(0, x.shape[1], _BATCH):
            some = rest[:, start : start + _BATCH]
            count = some.shape[1]
            padded = np.zeros((len(some), next(width for width in _WIDTHS if width >= count)))
            padded[:, :count] = some
            some[:] = function(padded)[:, :count]
        return x.reshape(right.shape)

    @cached_property
    def _first(self) -> _Probed:
        return self._probed(0)

    @cached_property
    def _for_search(self) -> list[tuple[_Probed, Floats]]:
        return list(self._weighted(self._first.needed, _MOST_BATCHES))

    def _weighted(self, probes: float, most: int) -> Iterator[tuple[_Probed, Floats]]:
        """Yield batches with weights for their columns, such that the weighted sum of zzᵀ has the expectation I.

        The last batch counts in part, so that an estimate does not jump where one more is needed.
        """
        exact = self._first.exact
        batches = float(np.clip((probes + exact) / _BATCH, 1, most))
        for index in range(int(np.ceil(batches))):
            probed = self._probed(index) if index else self._first
            weights = np.full(_BATCH, min(batches - index, 1) / (_BATCH * batches - exact))
            weights[: probed.exact] = 1
            yield probed, weights

    def _probed(self, index: int) -> _Probed:
        basis = self.analysis.indicators / self._scale[self.analysis.edge :, None]
        basis /= np.linalg.norm(basis, axis=0)
        columns = np.random.default_rng(index).integers(2, size=(len(basis), _BATCH)) * 2.0 - 1
        columns -= basis @ (basis.T @ columns)
        exact = 0 if index else basis.shape[1]
        columns[:, :exact] = basis[:, :exact]
        lanczos = krylov.Lanczos(self.multiply, columns)
        # The variance of a probe's estimate of a trace is twice the sum of the squares off the diagonal.
        for_gradient = lanczos.form(lambda node: (node - 1) ** 2) / len(basis) / _PARAMETER_ERROR**2
        for_value = 2 * lanczos.form(lambda node: _remainder(node) ** 2) / _LOG_DET_ERROR**2
        needed = max(for_gradient[exact:].mean(), for_value[exact:].mean())
        return _Probed(columns, lanczos.apply(_inverse_root), exact, lanczos.form(_remainder), needed)


def _inverse_root(nodes: Floats) -> Floats:
    return nodes**-0.5


def _remainder(nodes: Floats) -> Floats:
    return np.asarray(np.log(nodes) - nodes + 1)


@kernel
def _colour(rows: Ints, cols: Ints, taken: Ints, colours: Ints) -> None:
    """Give each node the first colour that no earlier neighbour has, which tells crossed factors apart."""
    for at in range(rows.size):
        col = cols[at]
        if rows[at] == col:
            while colours[col] < 62 and taken[col] >> colours[col] & 1:
                colours[col] += 1
        else:
            taken[rows[at]] |= 1 << colours[col]


@kernel
def _eliminate(indptr: Ints, indices: Ints, between: Ints, values: Floats, scale: Floats, links: Floats) -> bool:
    """Turn A's diagonal into `scale`, and fill in C. Return False if A is plainly not positive definite."""
    edge = indptr.size - 1
    for node in range(scale.size):
        if not 0 < scale[node] < np.inf:
            return False
        scale[node] **= -0.5
        for at in range(indptr[min(node, edge)], indptr[min(node + 1, edge)]):
            links[at] = values[between[at]] * scale[node]
            scale[edge + indices[at]] -= links[at] ** 2
    for at in range(links.size):
        links[at] *= scale[edge + indices[at]]
    return True


@kernel
def _subtract_gram(indptr: Ints, indices: Ints, links: Floats, x: Floats, count: int, out: Floats) -> None:
    """Subtract CᵀCx from `out`, for some rows of C. Both are flat matrices with `count` columns."""
    if count == _BATCH:
        _subtract_gram_of(_BATCH, indptr, indices, links, x, out)
    elif count == LANES:
        _subtract_gram_of(LANES, indptr, indices, links, x, out)
    else:
        _subtract_gram_of(1, indptr, indices, links, x, out)


@intrinsic
def _on_stack(_: Any) -> Any:
    """Return room for a row of a batch. No other array can overlap it, so the compiler keeps it in registers."""

    def generate(context: Any, builder: Any, signature: Any, _: Any) -> Any:
        row, step = context.make_array(signature.return_type)(context, builder), cgutils.intp_t(8)
        data = cgutils.alloca_once(builder, context.get_data_type(types.float64), _BATCH)
        context.populate_array(
            row, data=data, shape=[cgutils.intp_t(_BATCH)], strides=[step], itemsize=step, meminfo=None
        )
        return row._getvalue()

    return types.float64[::1](), generate


@inlined
def _subtract_gram_of(count: int, indptr: Ints, indices: Ints, links: Floats, x: Floats, out: Floats) -> None:
    work = _on_stack()
    for row in range(indptr.size - 1):
        for k in range(count):
            work[k] = 0
        for at in range(indptr[row], indptr[row + 1]):
            axpy(count, links[at], x, indices[at] * count, work, 0)
        for at in range(indptr[row], indptr[row + 1]):
            axpy(count, -links[at], work, 0, out, indices[at] * count)


@kernel
def _invert_links(indptr: Ints, links: Floats, between: Ints, diagonal: Ints, entries: Floats) -> None:
    for row in range(indptr.size - 1):
        for at in range(indptr[row], indptr[row + 1]):
            entries[between[at]] = -links[at]
            entries[diagonal[row]] += links[at] ** 2
