"""This module reads the arguments of `fit`: its formulas, the class of model, and the options of that class."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from nestla.arguments import check_choice, check_flag, check_name, check_number
from nestla.engines.fitting.integrating import choose_strategy
from nestla.errors import ArgumentTypeError, ModelValidationError, listing, suggestion
from nestla.families.base import Family
from nestla.families.links import LINKS
from nestla.families.truncated import Limit
from nestla.formula.expressions import checked, constants_among, names_in
from nestla.formula.parser import parse, parse_right_side
from nestla.formula.tree import Node, name
from nestla.frontend.residuals import ResidualOptions
from nestla.frontend.restrictions import read_truncation
from nestla.frontend.sides import LeftSide, RightSide, read_link, require_apart, reused
from nestla.model.estimator import Estimator
from nestla.parameters.parameter import checked_priors
from nestla.terms.base import Term
from nestla.terms.training import Training

_OF_SCALE = ("noise_formula", "noise_offset")
_OF_SLOPE = ("z_column", "logslope_formula", "noise_offset", "frailty_sd")
_OF_FAMILY = ("zero_formula", "truncation", "correlation", "known_sd")
_OF_FRAILTY = ("baseline_target", "frailty_sd")
_OF_SPLINE = ("timewiggle()", "tv()", "background_hazard")
# Each class takes these keywords and directives, besides those that all classes take.
SURVIVAL_CLASSES = {
    "transformation": _OF_SPLINE,
    "cox": ("tv()",),
    "weibull": _OF_SPLINE,
    "exponential": ("background_hazard",),
    "location-scale": (*_OF_SCALE, *_OF_SPLINE, "survmodel()"),
    "marginal-slope": (*_OF_SLOPE, *_OF_SPLINE),
    "latent": (*_OF_FRAILTY, "background_hazard"),
    "latent-binary": _OF_FRAILTY,
}
_CLASSES = {key: (*own, "survival_likelihood", "strata()") for key, own in SURVIVAL_CLASSES.items()} | {
    "standard": ("family", "link", "link()", "trials", "flexible_link", "linkwiggle()", *_OF_SCALE, *_OF_FAMILY),
    "bernoulli-marginal-slope": ("family", "link", "link()", "trials", *_OF_SLOPE),
    "transformation-normal": ("transformation_normal", *_OF_SCALE, "timewiggle()"),
}
# The names of the terms of each further formula start with these prefixes.
PREFIXES = {"noise_formula": "scale:", "zero_formula": "zero:", "logslope_formula": "slope:"}
# In `formulas`, these parameters stand for those keywords. Any other's terms are marked with its own name.
_KEYWORDS = {"sigma": "noise_formula", "phi": "noise_formula", "zero": "zero_formula", "slope": "logslope_formula"}


@dataclass
class Request:
    """A request holds the parsed and checked arguments of `fit`, before any data are read."""

    kind: str  # This is a key of _CLASSES.
    left: LeftSide
    main: RightSide
    further: dict[str, RightSide]  # The keys are keywords such as "noise_formula", or parameters that have none.
    options: Mapping[str, Any]  # Only options that the user gave are here.
    link: str | None
    is_flexible: bool
    weights: Node | None
    frequencies: Node | None
    priors: Mapping[str, object]
    graphs: Mapping[str, Any] | None
    strategy: str | None  # This is None if the hyperparameters are optimised.
    estimator: Estimator = field(default_factory=Estimator)

    @classmethod
    def read(
        cls,
        formula: str,
        *,
        offset: str | None = None,
        weights: str | None = None,
        frequencies: str | None = None,
        terms: Term | Sequence[Term] = (),
        priors: Mapping[str, object] | None = None,
        graphs: Mapping[str, Any] | None = None,
        matrices: Mapping[str, Any] | None = None,
        hyperparameters: str | None = None,
        method: str | None = None,
        ddf: str | None = None,
        cluster: str | None = None,
        robust: bool | None = None,
        **keywords: Any,
    ) -> "Request":
        """Read the arguments of `fit` that describe the model. The `keywords` are those that depend on its class."""
        strategy = choose_strategy("optimize" if hyperparameters is None else hyperparameters)
        priors = checked_priors(priors)
        tree = parse(formula)
        if tree.kind != "~":
            raise tree.error("A formula needs a response and a '~', as in 'y ~ x'.")
        left, main = LeftSide.read(tree.args[0]), RightSide.read(tree.args[1])
        options, clusters = _given(keywords, left), _clusters(main, column(cluster, "cluster"))
        kind = _kind(left, options)
        _require_usable(kind, [*options, *main.functions])
        further = _further_sides(kind, options, tree.args[1])
        main.offsets += filter(None, [column(offset, "offset")])
        if not isinstance(matrices, Mapping | None):
            raise ModelValidationError("matrices must map names to matrices, as in {'A': pedigree(table)}.")
        for side in (main, *further.values()):
            side.terms = [term.with_matrices(matrices or {}) for term in side.terms]
        main.terms += read_effects(terms)
        if left.trials and "trials" in options:
            raise ModelValidationError("Give the trials through cbind() or trials=, not both.")
        if left.trials and "trials" not in _CLASSES[kind]:
            raise ModelValidationError(f"A {kind} model has no trials, so it cannot take cbind().")
        written = main.choice("link", "type", [*LINKS, *(f"flexible({link})" for link in LINKS)])
        link, is_flexible = read_link(written or options.get("link"))
        is_flexible |= "flexible_link" in options or "linkwiggle" in main.directives
        weighting = column(weights, "weights"), column(frequencies, "frequencies")
        request = cls(kind, left, main, further, options, link, is_flexible, *weighting, priors, graphs, strategy)
        request.estimator = Estimator.read(bool(strategy), method, ddf, clusters, robust)
        request.require_roles_apart()
        return request

    @property
    def sides(self) -> list[RightSide]:
        return [self.main, *self.further.values()]

    @property
    def trials(self) -> Node | str | None:
        return self.left.trials or self.options.get("trials")

    @property
    def truncation(self) -> tuple[Limit, ...]:
        return read_truncation(self.options.get("truncation"))

    @property
    def parameters(self) -> dict[str, str]:
        """Return the name of the parameter for each key of `further` that was given through `formulas`."""
        return {_KEYWORDS.get(name, name): name for name in self.options.get("formulas", ())}

    def spellings(self, family: Family) -> dict[str, list[str]]:
        """Return the short names that each term's text stands for. A term that several predictors share has several."""
        names = {text: short for side in self.sides for text, short in side.names.items()}
        prefixes = [f"{name}:" for name in family.shares_terms if name not in self.further]
        if prefixes:
            shared = {name: [name] for term in self.main.all_terms for name in term.components()} | self.main.names
            for text, short in shared.items():
                names[text] = [prefix + name for prefix in prefixes for name in short]
                names |= {prefix + text: [prefix + name for name in short] for prefix in prefixes}
        return names

    @property
    def residuals(self) -> ResidualOptions:
        return ResidualOptions.read(self.options.get("correlation"), self.options.get("known_sd"))

    @property
    def score(self) -> Node | None:
        """Return the expression of the `z_column`, if there is one."""
        return column(self.options.get("z_column"), "z_column")

    @property
    def background_hazard(self) -> Node | None:
        return column(self.options.get("background_hazard"), "background_hazard")

    @property
    def weighting(self) -> list[Node]:
        """Return the expressions of the weights and the frequencies, where they were given."""
        return list(filter(None, (self.weights, self.frequencies)))

    @property
    def outcomes(self) -> list[Node]:
        """Return the expressions that make up the response. A row that lacks any of them is only predicted."""
        family, background = self.options.get("family"), self.background_hazard
        return [*filter(None, (*self.left, background)), *(family.outcomes if isinstance(family, Family) else ())]

    @property
    def inputs(self) -> list[Node]:
        """Return every expression that the model evaluates on a table."""
        family, named = self.options.get("family"), [column(self.options.get("trials"), "trials"), self.score]
        covariates = (node for side in self.sides for node in side.inputs)
        of_family = family.inputs if isinstance(family, Family) else ()
        named += [limit for limit in self.truncation if isinstance(limit, Node)]
        return [
            *self.outcomes,
            *filter(None, named),
            *covariates,
            *of_family,
            *self.residuals.inputs,
            *self.weighting,
            *self.estimator.inputs,
        ]

    @property
    def columns(self) -> tuple[list[str], set[str]]:
        """Return the names that the model reads, and those of them, such as pi, that need not be columns."""
        inputs = self.inputs
        return names_in(*inputs), constants_among(*inputs)

    @property
    def terms(self) -> list[Term]:
        return [term for side in self.sides for term in side.all_terms]

    def settled(self, data: Training) -> "Request":
        """Return the request with `scale` and `center` in the response and offsets replaced by learned arithmetic.

        Terms learn their own transformations when they are bound to the data.
        """

        def of_side(side: RightSide) -> RightSide:
            return replace(side, offsets=list(map(data.settled, side.offsets)))

        response, *others = self.left
        left = LeftSide(data.settled(response), *(node and data.settled(node) for node in others))
        further = {keyword: of_side(side) for keyword, side in self.further.items()}
        return replace(self, left=left, main=of_side(self.main), further=further)

    def require_roles_apart(self) -> None:
        """Refuse a covariate that is also the response, the event or the `z_column`."""
        covariates = [
            node for side in self.sides for each in side.inputs for node in each.walk() if node.kind == "name"
        ]
        if not self.left.event:
            require_apart(self.left.response, [node for side in self.sides for node in side.inputs], self.left.trials)
        outcomes = [set(names_in(node)) for node in (self.left.response, self.left.event) if node and self.left.event]
        for node in covariates:
            if {node.value} in outcomes:
                raise node.error(
                    f"'{node.value}' is the outcome, so it cannot be a covariate too. For an effect that changes with "
                    "time, write tv(x)."
                )
            if node == self.score:
                raise node.error(
                    f"'{node.value}' is the z_column, which has a slope already, so no formula can hold it."
                )


def column(given: object, keyword: str) -> Node | None:
    """Return the expression that reads the column which a keyword names, or None if it names none."""
    if not isinstance(given, str | None):
        raise ModelValidationError(f"{keyword} must be the name of a column, not a {type(given).__name__}.")
    return None if given is None else name(given)


def _clusters(main: RightSide, given: Node | None) -> Node | None:
    """Take any `cluster()` out of the formula, and return its expression or else the one `given` as a keyword."""
    if (call := main.directives.pop("cluster", None)) is None:
        return given
    if len(call.args) != 1 or call.positional != call.args:
        raise call.error("cluster() takes one column.")
    if given and given.text != call.args[0].text:
        raise call.error("Give the clusters through cluster() or cluster=, not both.")
    return checked(call.args[0])


def _further_sides(kind: str, options: Mapping[str, Any], main: Node) -> dict[str, RightSide]:
    """Return the right side of each further predictor, by keyword.

    Some classes reuse the main formula for a predictor that has no formula of its own.
    """
    trees = {keyword: parse_right_side(options[keyword]) for keyword in PREFIXES if keyword in options}
    if "z_column" in _CLASSES[kind]:
        trees.setdefault("logslope_formula", reused(main))
    elif kind == "transformation-normal":
        trees.setdefault("noise_formula", reused(main))
    trees |= {
        name: parse_right_side(text) for name, text in options.get("formulas", {}).items() if name not in _KEYWORDS
    }
    further = {key: RightSide.read(side, PREFIXES.get(key, f"{key}:")) for key, side in trees.items()}
    if noise_offset := column(options.get("noise_offset"), "noise_offset"):
        if not (side := further.get("noise_formula") or further.get("logslope_formula")):
            raise ModelValidationError("noise_offset needs a noise_formula, if only '1'.")
        side.offsets.append(noise_offset)
    return further


def read_effects(given: object) -> list[Term]:
    """Return what was given as `terms=`, which is one effect or a list of them."""
    terms: list[Any] = list(given) if isinstance(given, list | tuple) else [given]
    if not all(isinstance(term, Term) for term in terms):
        raise ModelValidationError("terms must be effects, such as CustomTerm(...). Others belong in the formula.")
    return terms


def _given(keywords: Mapping[str, Any], left: LeftSide) -> dict[str, Any]:
    """Check the keywords, and return those that differ from their defaults."""
    options = {keyword: value for keyword, value in keywords.items() if value is not None}
    for keyword in options.keys() & {"flexible_link", "transformation_normal"}:
        check_flag(options[keyword], keyword)
        if not options[keyword]:
            del options[keyword]
    if not read_truncation(options.get("truncation")):
        options.pop("truncation", None)
    formulas = options.get("formulas", {})
    if not (isinstance(formulas, Mapping) and all(isinstance(each, str) for pair in formulas.items() for each in pair)):
        raise ModelValidationError("formulas must map parameters to right-hand sides, as in {'skew': 's(age)'}.")
    for parameter in filter(_KEYWORDS.__contains__, formulas):
        if _KEYWORDS[parameter] in options:
            raise ModelValidationError(f"'{parameter}' in formulas is the {_KEYWORDS[parameter]}, so give only one.")
        options[_KEYWORDS[parameter]] = formulas[parameter]
    if "link" in options:
        check_name(options["link"], "link")
    if not isinstance(options.get("family", ""), str | Family):
        raise ArgumentTypeError(f"family must be a name, or an object such as Poisson(), not {options['family']!r}.")
    if options.get("family") in ("auto", *["survival"] * bool(left.event)):
        del options["family"]
    if "frailty_sd" in options and check_number(options["frailty_sd"], "frailty_sd") < 0:
        raise ModelValidationError(f"frailty_sd cannot be negative, as {options['frailty_sd']} is.")
    check_choice(options.get("baseline_target"), "baseline_target", (None, "weibull", "gompertz"))
    return options


def _kind(left: LeftSide, options: Mapping[str, Any]) -> str:
    """Return the class of model, as a key of `_CLASSES`."""
    if left.event:
        if (named := _spelled(options.get("family"))) in SURVIVAL_CLASSES:
            raise ModelValidationError(f"A survival model takes no family. Write survival_likelihood='{named}'.")
        kind = _spelled(options.get("survival_likelihood", "transformation"))
        if kind not in SURVIVAL_CLASSES:
            raise ModelValidationError(f"Unknown survival_likelihood '{kind}'. {suggestion(kind, SURVIVAL_CLASSES)}")
        return kind
    if "survival_likelihood" in options:
        raise ModelValidationError("survival_likelihood needs a response such as Surv(time, event).")
    if "transformation_normal" in options:
        return "transformation-normal"
    return "bernoulli-marginal-slope" if _spelled(options.get("family")) == "bernoulli-marginal-slope" else "standard"


def _spelled(key: object) -> str:
    return str(key).lower().replace("_", "-")


def _require_usable(kind: str, given: list[str]) -> None:
    """Refuse an option that this class of model does not take, and the lack of one that it needs."""
    for option in given:
        if option not in (*_CLASSES[kind], "formulas"):
            takers = [key for key, own in _CLASSES.items() if option in own]
            model = f"survival model with the {kind} likelihood" if kind in SURVIVAL_CLASSES else f"{kind} model"
            raise ModelValidationError(f"A {model} cannot use {option}, which is for {listing(takers)}.")
    needed = "z_column" if "z_column" in _CLASSES[kind] else "frailty_sd" if kind == "latent-binary" else None
    if needed and needed not in given:
        raise ModelValidationError(f"A {kind} model needs {needed}.")
