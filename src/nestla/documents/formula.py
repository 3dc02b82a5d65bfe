"""A formula with its keywords, from a document or from the command line."""

import inspect
from dataclasses import dataclass
from typing import Any

from nestla.documents.section import Section
from nestla.documents.vocabulary import read_family, read_graph_file, read_prior
from nestla.formula.api import columns_named, fit
from nestla.results.model import Model
from nestla.syntax.expressions import names_in

KEYWORDS = [key for key in inspect.signature(fit).parameters if key not in ("data", "terms", "threads")]
_COLUMN_KEYWORDS = ("offset", "weights", "frequencies", "trials", "noise_offset")


@dataclass(frozen=True)
class FormulaModel:
    """A call of `nestla.fit` that waits for its table."""

    keywords: dict[str, Any]

    def fit(self, frame: Any, *, threads: int | None = None) -> Model:
        return fit(frame, threads=threads, **self.keywords)

    def columns(self) -> dict[str, bool]:
        """The columns that it reads, and for each whether it holds labels."""
        given = self.keywords.get
        plain = [*filter(None, map(given, _COLUMN_KEYWORDS)), *names_in(*getattr(given("family"), "inputs", ()))]
        named = columns_named(self.keywords["formula"], given("noise_formula"), given("zero_formula"))
        return dict.fromkeys(plain, False) | named


def read_formula_model(document: Section) -> FormulaModel:
    document.expect(["formula"], [*KEYWORDS, "likelihood"])
    priors, graphs = document.section("priors"), document.section("graphs")
    texts = {key: document.get(key, str) for key in KEYWORDS if key not in ("priors", "graphs")}
    keywords = {key: text for key, text in texts.items() if text is not None}
    keywords["hyperparameters"] = document.word("hyperparameters", "optimize", "integrate")
    keywords["priors"] = {
        name: read_prior(priors.section(name)) if isinstance(prior, dict) else priors.get(name, float)
        for name, prior in priors.content.items()
    }
    keywords["graphs"] = {
        name: read_graph_file(graphs, name) if isinstance(graph, str) else graph
        for name, graph in graphs.content.items()
    }
    if "likelihood" in document:
        if "family" in document:
            raise document.error("give 'family' or 'likelihood', not both.")
        keywords["family"] = read_family(document)
    model = FormulaModel(keywords)
    with document.blamed():
        model.columns()  # which parses the formulas
    return model
