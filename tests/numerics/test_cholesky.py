import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_equal
from scipy import sparse

import nestla
from nestla.numerics.linalg.cholesky import NotPositiveDefinite, SparseAnalysis, SparseCholesky
from nestla.numerics.linalg.dissection import straight_dissection
from nestla.numerics.linalg.elimination import Adjacency, eliminate
from nestla.numerics.linalg.ordering import minimum_degree, nested_dissection
from nestla.numerics.runtime import memory
from nestla.numerics.runtime.threads import running


def lattice(side):
    path = sparse.diags_array([-1.0, 2.1, -1], offsets=[-1, 0, 1], shape=(side, side))
    grid = sparse.kronsum(path, path)
    return (grid @ grid).toarray()


def crossed(rng, rows=3000):
    design = np.hstack([np.eye(levels)[rng.integers(levels, size=rows)] for levels in (400, 120, 1)])
    return design.T @ design + np.eye(design.shape[1])


def factorised(matrix):
    rows, cols = np.nonzero(np.tril(matrix))
    return SparseCholesky(SparseAnalysis(len(matrix), rows, cols), matrix[rows, cols]), rows, cols


def check_against_dense(matrix, rng):
    (factor, rows, cols), inverse = factorised(matrix), np.linalg.inv(matrix)
    close = {"rtol": 1e-8, "atol": 1e-10 * np.abs(inverse).max()}
    assert_allclose(2 * np.log(factor.pivots).sum(), np.linalg.slogdet(matrix).logabsdet, atol=1e-9)
    for right in (rng.normal(size=len(matrix)), rng.normal(size=(len(matrix), 7))):
        assert_allclose(factor.solve(right), inverse @ right, **close)
    assert_allclose(factor.inverse_on_pattern(), inverse[rows, cols], **close)
    anywhere = rng.integers(len(matrix), size=(2, 200))
    assert_allclose(factor.inverse_at(*anywhere), inverse[*anywhere], **close)


@given(st.integers(1, 70), st.sampled_from([0, 0.02, 0.1, 0.4, 1]), st.integers(0, 999))
def test_any_pattern_matches_dense_algebra(size, density, seed):
    rng = np.random.default_rng(seed)
    links = np.tril(rng.normal(size=(size, size)) * (rng.uniform(size=(size, size)) < density), -1)
    links += links.T
    check_against_dense(links + np.diag(np.abs(links).sum(axis=1) + 1), rng)


def test_patterns_that_need_an_ordering_match_dense_algebra(rng):
    check_against_dense(lattice(40), rng)
    check_against_dense(crossed(rng), rng)


@pytest.mark.parametrize("size", [2, 30])
def test_an_indefinite_matrix_is_reported(size):
    with pytest.raises(NotPositiveDefinite):
        factorised(np.ones((size, size)) - 0.5 * np.eye(size))


@pytest.mark.parametrize("reduce_fill", [minimum_degree, nested_dissection])
def test_an_ordering_beats_the_band_of_a_lattice(reduce_fill):
    if reduce_fill is nested_dissection:
        pytest.importorskip("pymetis", reason="has no wheel for this platform")
    graph = Adjacency.from_links(3600, *np.nonzero(np.tril(lattice(60))))
    banded, ordered = (eliminate(graph, order).below.sum() for order in (np.arange(3600), reduce_fill(graph)))
    assert ordered < 0.6 * banded


@pytest.mark.parametrize("turn", [0, 0.4])
def test_straight_cuts_beat_the_band_of_a_lattice(turn):
    graph = Adjacency.from_links(3600, *np.nonzero(np.tril(lattice(60))))
    points = np.indices((60, 60)).reshape(2, -1).T @ [[np.cos(turn), np.sin(turn)], [-np.sin(turn), np.cos(turn)]]
    banded, cut = (eliminate(graph, order).entries for order in (np.arange(3600), straight_dissection(graph, points)))
    assert cut < 0.6 * banded


@given(st.integers(1, 80), st.sampled_from([2, 3]), st.sampled_from([0, 0.03, 1]), st.integers(0, 999))
def test_straight_cuts_order_every_node_even_if_points_coincide_or_links_are_long(size, dimension, density, seed):
    rng = np.random.default_rng(seed)
    graph = Adjacency.from_links(size, *np.nonzero(np.tril(rng.uniform(size=(size, size)) < density)))
    points = rng.integers(1 + seed % 5, size=(size, dimension)) * 0.1
    assert_equal(np.sort(straight_dissection(graph, points)), np.arange(size))


def test_a_chain_with_a_dense_row_has_no_fill():
    nodes = np.arange(1, 5000)
    rows, cols = np.concatenate([nodes[1:], nodes]), np.concatenate([nodes[:-1], 0 * nodes])
    assert SparseAnalysis(5000, rows, cols).layout.below.size <= rows.size


@pytest.mark.parametrize("held", [0, 3])
def test_shared_subtrees_give_the_same_bits_on_any_number_of_threads(rng, held):
    matrix, right = lattice(45), rng.normal(size=(45**2, 60))
    appended = sparse.random_array((len(matrix), held), density=0.01, format="csr", rng=rng) if held else None
    rows, cols = np.nonzero(np.tril(matrix))
    analysis, answers = SparseAnalysis(len(matrix), rows, cols, appended=appended), []
    assert all(share.size for share in analysis.schedule_for(60).shares) and analysis.schedule_for(60).shares
    for threads in (1, 2):
        with running(threads):
            factor = analysis.factorise(matrix[rows, cols])
            answers.append([factor.solve(right), factor.inverse_on_pattern(), factor.appended_gram])
    assert_equal(*answers)
    inverse, columns = np.linalg.inv(matrix), appended.toarray() if held else right[:, :0]
    for found, expected in zip(
        answers[0], [inverse @ right, inverse[rows, cols], columns.T @ inverse @ columns], strict=True
    ):
        assert_allclose(found, expected, atol=1e-9)


@pytest.mark.parametrize("missing", [0, 0.01])
def test_fully_crossed_blocks_match_dense_algebra(missing, rng):
    """Neighbouring blocks have the same rows below them, unless a cell is missing, and then share their work."""
    a, b = np.divmod(np.flatnonzero(rng.random(60 * 40) >= missing), 40)
    slopes = rng.normal(size=(a.size, 1, 3))
    design = np.hstack([(np.eye(f.max() + 1)[f, :, None] * slopes).reshape(a.size, -1) for f in (a, b)])
    check_against_dense(design.T @ design + np.eye(design.shape[1]), rng)


@given(st.integers(1, 60), st.sampled_from([0, 0.02, 0.1, 0.4]), st.integers(0, 999))
def test_the_tree_and_counts_are_those_of_dense_elimination(size, density, seed):
    rng = np.random.default_rng(seed)
    links, order = np.tril(rng.uniform(size=(size, size)) < density, -1), rng.permutation(size)
    filled = np.tril((links | links.T)[np.ix_(order, order)])
    for col in range(size):
        filled |= np.tril(np.outer(filled[:, col], filled[:, col]), -1)
    found = eliminate(Adjacency.from_links(size, *np.nonzero(links)), order)
    assert_equal(found.below, filled.sum(axis=0))
    assert_equal(found.parent, np.where(filled.any(axis=0), filled.argmax(axis=0), -1))


def test_a_factor_is_counted_without_a_walk_over_it():
    """A hub that goes first joins a million nodes, whose factor has half a trillion entries."""
    size = 10**6
    star = Adjacency.from_links(size, np.arange(size), np.zeros(size, dtype=np.int64))
    assert eliminate(star, np.arange(size)).entries == size * (size - 1) // 2


def test_crossed_levels_that_a_prior_ties_together_are_refused_with_their_size(rng, monkeypatch):
    monkeypatch.setattr(memory, "_free_bytes", lambda: 2**27)
    table = {"a": rng.integers(6_000, size=80_000), "t": rng.integers(4_000, size=80_000), "y": rng.normal(size=80_000)}
    with pytest.raises(nestla.InferenceError, match=r"largest term is '\(1\|a\)' .* needs 0\.[34] GiB"):
        nestla.fit(table, "y ~ (1|a) + ar1(t)")
