import io
import json
from contextlib import suppress
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from scipy import sparse

from nestla import BYM2, LGM, SAR, Besag, CompilationError, Gaussian, NestlaError, load_graph_file
from nestla.terms.spatial.graph import read_graph

W = np.array([[0, 1, 0, 0], [1, 0, 2, 0], [0, 2, 0, 0], [0, 0, 0, 0.0]])
EDGES = [(0, 1, 1.0), (2, 1, 2.0), (3, 3, 1.0)]
FORMS = {
    "array": W,
    "lists": W.tolist(),
    "self-loops": W + np.eye(4),
    "sparse array": sparse.coo_array(W),
    "sparse matrix": sparse.csr_matrix(W),
    "labelled matrix": pd.DataFrame(W).iloc[[2, 0, 3, 1], ::-1],
    "pairs": {0: [1], 1: [(0, 1), (2, 2)], 2: [[1, 2.0]], 3: []},
    "mappings": {"3": {}, "0": {1: 1}, "1": {0.0: 1, "2": np.float32(2)}, "2": {"1": 2}},
    "edges": EDGES,
    "edges twice": pd.DataFrame([*EDGES, (1, 2, 2.0)], columns=["from", "to", "weight"]),
    "edge array": np.array([*EDGES, (1, 0, 1.0)]),
    "arrow": pa.table(dict(zip("abw", zip(*EDGES, strict=True), strict=True))),
    "like libpysal": SimpleNamespace(
        neighbors={0: [1], 1: [0, 2], 2: [1], 3: []}, weights={0: [1], 1: [1, 2], 2: [2], 3: []}
    ),
    "like networkx": SimpleNamespace(
        is_multigraph=lambda: False,
        adjacency=lambda: [(0, {1: {}}), (1, {0: {}, 2: {"weight": 2}}), (2, {1: {"weight": 2}}), (3, {})],
    ),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_graph(form):
    graph = read_graph(FORMS[form])
    assert list(graph.nodes) == ["0", "1", "2", "3"]
    assert_array_equal(graph.undirected().toarray(), W)
    assert not graph.one_way_warnings("e")


@pytest.mark.parametrize("nodes", [["b", "a", "d", "c"], ["4", "2", "3", "1"], ["01", "02", "10", "03"], list("abc")])
@pytest.mark.parametrize("form", ["first column", "index", "header alone", "shuffled", "arrow", "names of R"])
def test_an_adjacency_table_as_a_csv_reader_gives_it(nodes, form):
    table = pd.DataFrame(W[: len(nodes), : len(nodes)], nodes, nodes)
    saved = {"shuffled": table[::-1], "names of R": table.add_prefix("X")}.get(form, table)
    types = {"Unnamed: 0": str} if form == "names of R" else None
    text = io.StringIO(saved.to_csv(index=form != "header alone"))
    found = pd.read_csv(text, index_col=0 if form == "index" else None, dtype=types)
    assert read_graph(pa.table(found) if form == "arrow" else found) == read_graph(table)


def test_three_weighted_edges_are_no_adjacency_table():
    assert read_graph(pd.DataFrame(EDGES, columns=["from", "to", "weight"])) == read_graph(EDGES)


def test_a_graph_file_may_have_comments_and_ids_from_zero(tmp_path):
    (tmp_path / "map.adj").write_text("# a line\r3\n0 1 1  # its end\n1 2 0 2\n2 1 1\n")
    assert load_graph_file(tmp_path / "map.adj") == {"0": ["1"], "1": ["0", "2"], "2": ["1"]}


def test_nodes_sort_as_strings_and_may_be_tuples():
    assert list(read_graph([(2, 10), (10, 1)]).nodes) == ["1", "10", "2"]
    assert read_graph({(0, 0): [(0, 1)], (0, 1): [((0, 0), 1.0)]}).weights.nnz == 2


def test_effects_compare_by_their_graphs():
    assert Besag("e", "r", W) == Besag("e", "r", FORMS["pairs"]) != Besag("e", "r", 2 * W)


@pytest.mark.parametrize("values", [[1, 2], [1.0, 2.0], ["01", "02"], pd.Categorical([1, 2])], ids=str)
def test_numbers_match_by_value(values):
    effect = Besag("e", "r", {"01": ["02"], "02": ["01"]})
    assert LGM("y", Gaussian(), effect).fit({"r": values, "y": [1.0, -1]}).mean[0] > 0


@pytest.mark.parametrize(
    ("graph", "message"),
    [
        ({}, "no nodes"),
        ([], "no rows"),
        ("map.graph", "not a str"),
        (None, "not a NoneType"),
        ({"a": ["b"]}, "'a' has the neighbour 'b'"),
        ({"a": "b", "b": "a"}, "must be a list"),
        ({1: [], "1": []}, "both read '1'"),
        ({"a": {"b": 0}, "b": []}, "'a' to 'b' must have a finite, positive weight"),
        ({"a": {"b": "x"}, "b": []}, "weight 'x'"),
        (-W, "positive weight, not -1"),
        (np.where(W, np.nan, 0), "not nan"),
        (pd.DataFrame(W, list("abcd"), list("abce")), "only one of them has 'd', 'e'"),
        (np.ones((5, 4)), "5 rows and 4 columns"),
        (sparse.eye_array(3, 4), "square"),
        ([("a", "b", 1), ("a", "b", 2)], "twice with different weights"),
        ([("a", "b", "c")], "third column"),
        ([("a", "b"), ("a", None)], "Row 1 .* missing"),
        (W + np.eye(4, k=1) * (W == 1), "between '0' and '1' .* symmetric"),
    ],
)
def test_a_bad_graph_is_refused_on_construction(graph, message):
    with pytest.raises(ValueError, match=message):
        BYM2("e", "r", graph)


def test_a_directed_graph_keeps_its_directions():
    assert SAR("e", "r", [("a", "b")], 0.5).graph.weights.toarray().tolist() == [[0, 1], [0, 0]]


def test_the_error_for_a_level_outside_an_edge_table_mentions_islands():
    with pytest.raises(CompilationError, match=r"'c'.*links it to itself"):
        LGM("y", Gaussian(), Besag("e", "r", [("a", "b")])).fit({"r": ["a", "c"], "y": [1.0, 2]})


def test_graph_files(tmp_path):
    expected = {"1": ["2"], "2": ["1", "3"], "3": ["2"], "4": []}
    (tmp_path / "map.graph").write_text("4\n1 1 2\n2 2 1\n3 3 1 2\r\n4 0\n")
    (tmp_path / "map.json").write_text(json.dumps(expected))
    assert load_graph_file(tmp_path / "map.graph") == load_graph_file(str(tmp_path / "map.json")) == expected


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("g", "", "number of nodes"),
        ("g", "2 1 0 1 0", "node 1 is listed twice"),
        ("g", "2 0 1 2 2 1 0", "from 0 to 1, but it has 2"),
        ("g", "2 1 1 3 2 0", "has 3"),
        ("g", "2 1 1 2 2 1", "ends after 1 of its 2"),
        ("g", "1 1 0 7", "left over"),
        ("g", "1 1 x", "has 'x'"),
        ("g.json", "[1]", "mapping"),
        ("g.json", '{"a": [], "a": []}', "twice"),
        ("g.json", "{", "cannot be read"),
    ],
)
def test_a_bad_graph_file_is_refused(tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(ValueError, match=message):
        load_graph_file(tmp_path / name)


ATOMS = st.sampled_from([0, 1, 2, 0, 1, 2, -1, 2.5, 10**400, np.nan, True, None, "1", "a", ""])
NESTED = st.recursive(
    ATOMS, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from("012"), inner), max_leaves=10
)
TOKENS = st.lists(st.sampled_from(["0", "1", "1", "2", "2", "-1", "٣", "²", "9" * 5000]), max_size=8).map(" ".join)


@settings(max_examples=300)
@given(TOKENS.map(lambda text: ("g", text)) | NESTED.map(lambda value: ("g.json", json.dumps(value))))
def test_any_file_gives_a_graph_or_one_of_our_errors(tmp_path_factory, file):
    (path := tmp_path_factory.getbasetemp() / file[0]).write_text(file[1], "utf-8")
    with suppress(NestlaError):
        assert (read_graph(load_graph_file(path)).weights.data > 0).all()


@settings(max_examples=300)
@given(NESTED)
@example([[1, 2, 2], 2])
@example([[0, 1], [{}, 1]])
@example([[[], 1], [1, 2]])
@example([[10**400]])
@example({"0": {"1": 10**400}, "1": []})
def test_any_value_gives_a_graph_or_one_of_our_errors(value):
    with suppress(NestlaError):
        graph = read_graph(value)
        assert graph.weights.shape == (len(graph.nodes),) * 2
