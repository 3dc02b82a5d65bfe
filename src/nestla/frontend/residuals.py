"""This module reads `correlation=` and `known_sd=`, and gives a Gaussian model the residuals that they describe."""

from dataclasses import replace
from typing import NamedTuple

from nestla.arguments import check_name
from nestla.data.source import Source
from nestla.errors import ModelValidationError, suggestion, warn
from nestla.families.gaussian import Gaussian
from nestla.formula.algebra import products
from nestla.formula.expressions import INTERVAL, checked, names_in
from nestla.formula.parser import parse_right_side
from nestla.formula.tree import Node, name
from nestla.frontend.memory import in_memory
from nestla.model.description import Description
from nestla.parameters.declared import ESTIMATE
from nestla.parameters.parameter import Settings
from nestla.terms.residuals.base import Correlation, Panel
from nestla.terms.residuals.exchangeable import Exchangeable
from nestla.terms.residuals.family import StructuredGaussian
from nestla.terms.residuals.serial import Autoregressive, Exponential
from nestla.terms.residuals.unstructured import Unstructured
from nestla.terms.training import Training
from nestla.terms.variables import underlying

STRUCTURES: dict[str, type[Correlation]] = {
    "ar1": Autoregressive,
    "cs": Exchangeable,
    "exp": Exponential,
    "us": Unstructured,
}


class ResidualOptions(NamedTuple):
    """What a user said of the residuals, before any data are read."""

    panel: Panel | None
    known_sd: Node | None

    @classmethod
    def read(cls, correlation: str | None, known_sd: str | None) -> "ResidualOptions":
        for value, keyword in ((correlation, "correlation"), (known_sd, "known_sd")):
            if value is not None:
                check_name(value, keyword)
        return cls(_panel(correlation) if correlation else None, name(known_sd) if known_sd else None)

    @property
    def inputs(self) -> list[Node]:
        return [*(self.panel.inputs if self.panel else ()), *filter(None, [self.known_sd])]

    def applied_to(
        self, description: Description, observed: Source, notes: list[str], is_flexible: bool = False
    ) -> Description:
        """Return the description with these residuals, and append any remarks for the summary to `notes`."""
        if not any(self):
            return description
        self._require_meaning(description, is_flexible)
        plain, correlation = description.family, None
        assert isinstance(plain, Gaussian)
        if self.known_sd:
            plain = replace(plain, sigma=1.0) if plain.sigma is ESTIMATE else plain
            notes.append(f"Each row's residual sd is '{self.known_sd.text}' times sigma.")
        if self.panel:
            in_memory(observed, "correlation=, which needs all the rows of a subject together,")
            data = Training(observed, observed, None, Settings(description.priors))
            correlation = STRUCTURES[self.panel.function].learn(self.panel, data)
            notes += [f"The residuals have the correlation {self.panel.name}.", *correlation.notes()]
            for message in data.settings.warnings:
                warn(message)
        family = StructuredGaussian(plain.sigma, link=plain.link, correlation=correlation, known_sd=self.known_sd)
        return replace(description, family=family)

    def _require_meaning(self, description: Description, is_flexible: bool) -> None:
        family, keyword = description.family, "correlation" if self.panel else "known_sd"
        if description.response.function == INTERVAL:
            raise ModelValidationError(f"{keyword}= needs exact responses, so it cannot go with Interval().")
        if type(family) is not Gaussian:
            advice = "For other families use a random effect, or a term such as ar1(t, group=id)." * bool(self.panel)
            raise ModelValidationError(
                f"{keyword}= describes Gaussian residuals, so a {family.label} model cannot have it. {advice}".rstrip()
            )
        if is_flexible:
            raise ModelValidationError(f"A model with {keyword}= cannot have a flexible link.")
        noise = [node for predictor in description.predictors[1:] for term in predictor.terms for node in term.inputs]
        if self.panel and description.frequencies:
            raise ModelValidationError(
                "frequencies= repeats a row, and correlation= allows one row for each visit. Repeat whole subjects in "
                "the table, under new names."
            )
        if self.known_sd and (description.weights or description.predictors[1:]):
            other = "weights" if description.weights else "noise_formula"
            raise ModelValidationError(f"known_sd= gives each row's variance, so {other}= cannot change it.")
        if not (self.panel and STRUCTURES[self.panel.function].has_variances):
            return
        if self.known_sd or set(names_in(self.panel.visit)) <= set(names_in(*noise)):
            other = "known_sd" if self.known_sd else f"a noise_formula that reads '{self.panel.visit.text}'"
            raise ModelValidationError(
                f"{self.panel.name} already has a variance for each visit, so it cannot go with {other}. Use ar1() or "
                "cs() with that."
            )


def _panel(text: str) -> Panel:
    call = parse_right_side(text)
    if call.function is None or len(call.args) != 1 or call.args[0].kind == "keyword":
        raise call.error("Write a correlation as in 'ar1(visit|id)', with one of ar1, cs, exp and us.")
    if call.function not in STRUCTURES:
        raise call.error(f"There is no correlation '{call.function}'. {suggestion(call.function, STRUCTURES)}")
    visit, *grouping = call.args[0].args if call.args[0].kind == "|" else call.args
    if not names_in(visit):
        raise visit.error(f"{call.function}() needs the column of the visits, as in {call.function}(visit|id).")
    if not grouping and STRUCTURES[call.function].needs_subject:
        raise call.error(f"{call.function}() needs the subjects, as in {call.function}({visit.text}|id).")
    groups = products(grouping[0]) if grouping else [()]
    # As in nlme, the residuals of `a/b` are correlated within the innermost groups.
    if grouping and not (groups and groups[-1] and all(set(group) <= set(groups[-1]) for group in groups)):
        raise grouping[0].error("The subjects are one column, or several joined by a colon, as in site:id.")
    return Panel(call.function, checked(underlying(visit)), tuple(map(underlying, groups[-1])))
