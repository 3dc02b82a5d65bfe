import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from nestla.numerics.design.columns import Columns
from nestla.numerics.design.design import Design, Rows
from nestla.numerics.design.strips import Strip

# A block's number of raw columns, whether it has a basis, its predictor, and its strips' widths.
# A strip of negative width is dense.
BLOCKS = st.tuples(
    st.sampled_from([12, 40, 90]),
    st.booleans(),
    st.integers(0, 1),
    st.lists(st.sampled_from([1, 2, 4, 7, -1, -3, -9]), min_size=1, max_size=2),
)


def random_strip(rng, rows, size, width):
    first = rng.integers(size - abs(width) + 1, size=rows)
    return Strip(int(first[0]) if width < 0 else first, rng.normal(size=(rows, abs(width))))


@given(st.lists(BLOCKS, min_size=1, max_size=3), st.sampled_from([1, 50, 1500]))
def test_products_match_those_of_the_dense_design(blocks, count):
    rng = np.random.default_rng(count)
    bases = [[rng.normal(size=(size, size - 1))] * has_basis for size, has_basis, _, _ in blocks]
    columns = Columns([size - has_basis for size, has_basis, _, _ in blocks], bases)
    encoded = [(k, [random_strip(rng, count, size, width) for width in widths]) for size, _, k, widths in blocks]
    dense = np.zeros((2, count, columns.size))
    for (k, strips), (size, *_), basis, own in zip(encoded, blocks, bases, columns.slices, strict=True):
        raw = np.zeros((count, size))
        for first, values in strips:
            raw[np.arange(count)[:, None], np.reshape(first, (-1, 1)) + np.arange(values.shape[1])] += values
        dense[k][:, own] = raw @ basis[0] if basis else raw
    rows = Rows.pack(columns, count, [(range(k, k + 1), strips) for k, strips in encoded])
    design = Design(columns, 2, [rows])

    def on_pattern(matrix):
        return np.append(matrix[design.pattern.rows, design.pattern.cols], matrix[:, columns.sparse_size :])

    x, scores, weights = (rng.normal(size=columns.size), rng.normal(size=(2, count)), rng.normal(size=(3, count)))
    assert_allclose(design.multiply(rows, columns.to_raw(x)), dense @ x, atol=1e-9)
    gradient = columns.from_raw(design.multiply_transposed(rows, scores))
    assert_allclose(gradient, np.einsum("kip,ki->p", dense, scores), atol=1e-9)
    hessian = sum(dense[k].T * weights[k + m] @ dense[m] for k in range(2) for m in range(2))
    assert_allclose(design.assemble(design.cross_products(rows, weights)), on_pattern(hessian), atol=1e-8)
    symmetric = np.cov(rng.normal(size=(columns.size, 5)))
    forms = [(1 + (k != m)) * (dense[k] @ symmetric * dense[m]).sum(axis=1) for k, m in design.predictor_pairs]
    assert_allclose(design.quadratic_forms(rows, design.spread(on_pattern(symmetric))), forms, atol=1e-8)
