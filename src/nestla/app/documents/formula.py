"""A formula with its keywords, from a document or from the command line."""

import inspect
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, get_args, get_origin, get_type_hints

from nestla.app.documents.reader import DocumentSection
from nestla.app.documents.vocabulary import read_family, read_graph_file, read_matrix_file, read_priors
from nestla.formula.expressions import names_in
from nestla.frontend.fit import fit
from nestla.frontend.request import Request
from nestla.results.model import Model
from nestla.terms.base import marked


class Keyword(NamedTuple):
    kind: type
    description: str


def _plain_keywords() -> dict[str, Keyword]:
    """Return the type and description of each keyword of `fit` that takes a word, a number or a flag."""
    described = dict(re.findall(r"^    (\w+): (.*(?:\n {8}.*)*)", inspect.getdoc(fit) or "", re.MULTILINE))
    keywords = {}
    for name, hint in get_type_hints(fit).items():
        kinds = [
            kind for kind in (str, bool, float) if kind in (hint, *get_args(hint)) and get_origin(hint) is not Mapping
        ]
        if kinds and name != "formula":
            keywords[name] = Keyword(kinds[0], " ".join(described.get(name, "").split()))
    return keywords


KEYWORDS = _plain_keywords()


@dataclass(frozen=True)
class FormulaModel:
    """A formula with the other keywords of `nestla.fit`, ready to be fitted to a table."""

    keywords: dict[str, Any]
    _request: Request | None = field(default=None, repr=False, compare=False)  # a submodel's, with its copies looked up

    def fit(self, frame: Any, *, threads: int | None = None) -> Model:
        return fit(frame, threads=threads, **self.keywords)

    @property
    def _keys(self) -> list[str]:
        return []

    @property
    def _columns(self) -> dict[str, bool]:
        request = self.request()
        return marked(names_in(*request.inputs), request.terms)

    def request(self) -> Request:
        return self._request or Request.read(**self.keywords)


def read_formula_model(document: DocumentSection) -> FormulaModel:
    document.expect(["formula"], [*KEYWORDS, "priors", "graphs", "matrices", "likelihood"])
    graphs = document.section("graphs")
    given = {key: document.get(key, keyword.kind) for key, keyword in KEYWORDS.items()}
    keywords = {key: value for key, value in given.items() if value is not None}
    keywords["formula"] = document.get("formula", str)
    keywords["hyperparameters"] = document.word("hyperparameters", "optimize", "integrate")
    keywords["priors"] = read_priors(document)
    keywords["graphs"] = {
        name: read_graph_file(graphs, name) if isinstance(graph, str) else graph
        for name, graph in graphs.content.items()
    }
    matrices = document.section("matrices")
    keywords["matrices"] = {name: read_matrix_file(matrices, name) for name in matrices.content}
    if "likelihood" in document:
        if "family" in document:
            raise document.error("give 'family' or 'likelihood', not both.")
        keywords["family"] = read_family(document)
    model = FormulaModel(keywords)
    with document.blamed():
        model.request()  # This raises for any mistake that can be found without the data.
    return model
