"""A document of several responses, each of which is a formula with its keywords."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from nestla.app.documents.formula import FormulaModel, read_formula_model
from nestla.app.documents.reader import DocumentSection
from nestla.app.documents.vocabulary import read_priors
from nestla.errors import DataContractError, listing
from nestla.frontend.joint import Submodel, fit_joint, read_requests
from nestla.results.joint import JointModel

_OF_WHOLE = ("hyperparameters", "method")


@dataclass(frozen=True)
class JointFormulas:
    """The formula of each submodel, with the other keywords of `nestla.fit_joint`, ready to be fitted to tables."""

    formulas: Mapping[str, FormulaModel]
    keywords: dict[str, Any]

    def fit(self, tables: Any, *, threads: int | None = None) -> JointModel:
        """Fit a mapping from each submodel's name to its table, or one table that serves them all."""
        return fit_joint(self._submodels(self._by_name(tables)), threads=threads, **self.keywords)

    def _by_name(self, tables: Any) -> Mapping[str, Any]:
        # A mapping of columns is itself a table.
        if not isinstance(tables, Mapping) or any(
            own._columns.keys() <= tables.keys() - self.formulas.keys() for own in self.formulas.values()
        ):
            return dict.fromkeys(self.formulas, tables)
        if tables.keys() != self.formulas.keys():
            raise DataContractError(f"Give a table for each of {listing(self.formulas)}, not for {listing(tables)}.")
        return tables

    def _submodels(self, tables: Mapping[str, Any]) -> dict[str, Submodel]:
        return {
            name: Submodel(tables[name], **{key: value for key, value in own.keywords.items() if key not in _OF_WHOLE})
            for name, own in self.formulas.items()
        }

    def _resolved(self) -> dict[str, FormulaModel]:
        """Return each submodel with its copies looked up, so that it knows all the columns that it reads."""
        requests, _ = read_requests(self._submodels(dict.fromkeys(self.formulas)), **self.keywords)
        return {name: FormulaModel(own.keywords, requests[name]) for name, own in self.formulas.items()}


def read_joint_formulas(document: DocumentSection) -> JointFormulas:
    document.expect(["submodels"], [*_OF_WHOLE, "priors"])
    submodels, formulas = document.section("submodels"), {}
    if not submodels.content:
        raise submodels.error("expected a formula under the name of each submodel, but found none.")
    for name in submodels.content:
        if not isinstance(name, str) or not re.fullmatch(r"\w[\w-]*", name):
            raise submodels.error(f"a run has a directory for each name, so {name!r} must be letters, digits, _ or -.")
        section = submodels.section(name)
        for key in (key for key in _OF_WHOLE if key in section):
            raise section.error(f"'{key}' is for the whole model, so it belongs beside 'submodels'.")
        formulas[name] = read_formula_model(section)
    keywords = {
        "priors": read_priors(document),
        "hyperparameters": document.word("hyperparameters", "optimize", "integrate"),
        "method": document.get("method", str),
    }
    with document.blamed():
        return JointFormulas(JointFormulas(formulas, keywords)._resolved(), keywords)
