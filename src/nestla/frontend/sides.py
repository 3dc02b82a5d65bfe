"""This module turns the two sides of a formula into a response, terms and offsets."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from nestla.data.table import Table
from nestla.errors import warn
from nestla.formula.algebra import Product, expand
from nestla.formula.expressions import CONSTANTS, checked, checked_response, combined, interval, names_in
from nestla.formula.options import Options, word
from nestla.formula.tree import Node, name, number
from nestla.model.description import LinearPredictor
from nestla.terms import CALLABLE_TERMS, Fixed, RandomEffects, Smooth
from nestla.terms.base import Predictor, Term
from nestla.terms.smooths.roughness import WIGGLE_OPTIONS
from nestla.terms.smooths.smoothing import read_by
from nestla.terms.variables import BASIS_FUNCTIONS, is_factor, underlying

_TERMS = {function: term for term in CALLABLE_TERMS for function in term.functions}
_DIRECTIVES = ("link", "linkwiggle", "timewiggle", "survmodel", "cluster")
_OF_SURVIVAL = ("strata", "tv")
_SURV_ARGUMENTS = {"right": 2, "left": 2, "counting": 3, "interval2": 2}
_STANDALONE = (*_TERMS, "diag", "offset", *_OF_SURVIVAL, *_DIRECTIVES)


class LeftSide(NamedTuple):
    """The left side holds the expression of the response, and of any trials, event indicator and entry time."""

    response: Node
    trials: Node | None = None
    event: Node | None = None
    entry: Node | None = None

    @classmethod
    def read(cls, node: Node) -> "LeftSide":
        """Read an expression, `cbind(successes, failures)`, `Surv(time, event)` or `Surv(entry, exit, event)`."""
        if node.function == "cbind":
            if len(node.args) != 2:
                raise node.error("cbind() takes the successes and the failures.")
            return cls(checked(node.args[0]), checked(Node("+", node.args)))
        if node.function == "Surv":
            return cls._of_survival(node)
        return cls(checked_response(node))

    @classmethod
    def _of_survival(cls, node: Node) -> "LeftSide":
        """Read `Surv()` as in R. A time that lies in an interval has that interval as its event too."""
        kind, count = Options(node, ("type",)).get("type", word(_SURV_ARGUMENTS), None), len(node.positional)
        if count not in (2, 3) or (kind and count != _SURV_ARGUMENTS[kind]):
            raise node.error(
                "Write Surv(time, event), with delayed entry Surv(entry, exit, event), or for intervals "
                'Surv(low, high, type="interval2").'
            )
        *entry, time, event = map(checked, node.positional)
        if kind == "interval2":
            return cls(ends := interval(time, event), None, ends)
        if kind == "left":
            return cls(ends := interval(Node("*", (time, event)), time), None, ends)
        return cls(time, None, event, *entry)


def require_apart(response: Node, covariates: Iterable[Node], trials: Node | None = None) -> None:
    """Refuse a covariate that is computed from the response.

    A response of several columns may share some with a covariate, as a change does with its baseline. So may a number
    of successes with one that counts the trials.
    """
    own = set(names_in(response)) - CONSTANTS.keys() or set(names_in(response))
    arithmetic = response.args[0] if response.function == "I" else response
    for node in covariates:
        read = set(names_in(node))
        reads_own = len(own) == 1 and (read == own if trials else read >= own)
        if reads_own or (len(own) > 1 and arithmetic in node.walk()):
            raise node.error(f"'{node.text}' is computed from the response '{response.text}', so it cannot explain it.")


def read_link(link: str | None) -> tuple[str | None, bool]:
    """Return the link's name, and whether it is written as `flexible(name)`."""
    flexible = re.fullmatch(r"""flexible\(\s*['"]?(\w+)['"]?\s*\)""", str(link))
    return (flexible[1], True) if flexible else (link, False)


def reused(side: Node) -> Node:
    """Return the main right side for use in another predictor, without its offsets, directives and constraints."""
    if side.function in ("offset", *_OF_SURVIVAL, *_DIRECTIVES):
        return number(1)
    kept = (arg for arg in side.args if not (arg.kind == "keyword" and arg.value in ("shape", "min", "max")))
    return replace(side, args=tuple(map(reused, kept)))


@dataclass
class RightSide:
    """A right side holds one predictor's parametric products, other terms, offsets and directives such as `link()`."""

    prefix: str
    parametric: list[Product] = field(default_factory=list)
    terms: list[Term] = field(default_factory=list)
    offsets: list[Node] = field(default_factory=list)
    directives: dict[str, Node] = field(default_factory=dict)
    names: dict[str, list[str]] = field(default_factory=dict)  # This maps a term's text to its short names.
    double_bars: list[Node] = field(default_factory=list)
    stratifiers: list[Node] = field(default_factory=list)  # the arguments of `strata()`
    varying: list[Node] = field(default_factory=list)  # those of `tv()`

    @classmethod
    def read(cls, tree: Node, prefix: str = "") -> "RightSide":
        """Sort the terms of a parsed right side by kind. `prefix` starts the names in a further predictor."""
        side = cls(prefix)
        for product in expand(tree):
            if len(product) > 1:
                product = tuple(side._add_margin(node) if node.function == "strata" else node for node in product)
            special = [node for node in product if node.function in _STANDALONE or node.kind == "()"]
            if special and len(product) > 1:
                raise special[0].error(
                    f"{special[0].text} cannot be part of an interaction. A smooth varies with a column through by=."
                )
            if special:
                side._add(special[0])
            else:
                side.parametric.append(tuple(node for node in product if underlying(node, _STANDALONE)))
        side.parametric += [(node,) for node in side.varying if (node,) not in side.parametric]
        side._tell_apart()
        return side

    def _tell_apart(self) -> None:
        """Name terms by their whole text where they differ only in their options."""
        short = [term.name for term in self.terms]
        texts = [text for text, names in self.names.items() for _ in names]
        for index, text in enumerate(texts):
            if short.count(short[index]) > 1 and len(self.names[text]) == 1:
                self.terms[index] = self.terms[index].spelled_out(text)
                self.names[text] = [self.terms[index].name]

    def _add(self, node: Node) -> None:
        if node.function == "offset":
            if len(node.args) != 1:
                raise node.error("offset() takes one column or expression.")
            self.offsets.append(checked(node.args[0]))
        elif node.function == "strata":
            self._add_strata(node)
        elif node.function == "tv":
            if (
                self.prefix
                or len(node.args) != 1
                or node.args[0].kind == "keyword"
                or node.args[0].function in BASIS_FUNCTIONS
            ):
                raise node.error("tv() takes one number or factor, and stands in the main formula.")
            underlying(node.args[0], _STANDALONE)
            self.varying.append(node.args[0])
        elif node.function in _DIRECTIVES:
            if node.function in self.directives or self.prefix:
                raise node.error(f"{node.function}() can stand once, in the main formula.")
            self.directives[str(node.function)] = node
        else:
            terms = self._terms_of(node)
            self.terms += terms
            self.names[self.prefix + node.text] = [term.name for term in terms]

    def _add_margin(self, call: Node) -> Node:
        """Return the factor that `strata()` is within an interaction, which is coded beside its main effect."""
        factor = Node("call", (combined(self._add_strata(call)),), "C")
        self.parametric += [(factor,)] * ((factor,) not in self.parametric)
        return factor

    def _add_strata(self, call: Node) -> list[Node]:
        """Take the columns of `strata()`, and return them."""
        if self.prefix or not call.args or call.positional != call.args:
            raise call.error("strata() takes one or more columns, and stands in the main formula.")
        columns = [underlying(node, _STANDALONE) for node in call.args]
        self.stratifiers += [node for node in columns if node not in self.stratifiers]
        return columns

    def _terms_of(self, node: Node) -> Sequence[Term]:
        if node.function in _TERMS:
            return [_TERMS[node.function].from_call(node, self.prefix)]
        if node.function == "diag":
            if [arg.kind for arg in node.args] != ["|"]:
                raise node.error("diag() takes one random effect, as in diag(0 + f | group).")
            return RandomEffects.from_bar(replace(node.args[0], kind="||"), self.prefix)
        if node.args[0].kind == "||":
            self.double_bars.append(node.args[0])
        return RandomEffects.from_bar(node.args[0], self.prefix)

    def _check_double_bars(self, table: Table) -> None:
        """Refuse `||` after a term of several columns, which lme4 leaves correlated and other packages do not."""
        for bar in self.double_bars:
            for node in (node for product in expand(bar.args[0]) for node in product):
                if node.function in BASIS_FUNCTIONS or is_factor(node, table):
                    effects, group = (arg.text for arg in bar.args)
                    raise bar.error(
                        f"Packages disagree on what || means for '{node.text}', which is not a single number. Write "
                        f"diag({effects} | {group}) for independent effects, or use one bar for correlated ones."
                    )

    def _check_differences(self, table: Table) -> None:
        """Warn of a smooth by an ordered factor that has no smooth to differ from, so that its first level is flat."""
        smooths = [term for term in self.terms if isinstance(term, Smooth)]
        for term in (term for term in smooths if term.by and term.gives_differences(table)):
            covariates, by = set(names_in(*term.inputs[:-1])), term.inputs[-1].text
            others = (other for other in self.terms if other is not term and by not in names_in(*other.inputs))
            if not any(covariates <= set(names_in(*other.inputs)) for other in others):
                warn(
                    f"'{by}' is ordered, so {term.name} gives differences from its first level, which has no curve. "
                    f"Add the same smooth without by=, or for a curve in every level write by=C({by})."
                )

    def choice(self, directive: str, option: str, known: Collection[str]) -> str | None:
        """Return the one argument of a directive such as `link(type=probit)`, or None if the directive is absent."""
        if (node := self.directives.get(directive)) is None:
            return None
        Options(node, (option,))
        if len(node.args) != 1:
            raise node.error(f"{directive}() takes one {option}, such as {next(iter(known))}.")
        given = node.args[0].args[0] if node.args[0].kind == "keyword" else node.args[0]
        return word(known)(name(given.text.replace("'", "")) if given.args else given)

    @property
    def strata(self) -> Node | None:
        """Return the factor of `strata()` and of `timewiggle(by=)`, if there is one."""
        call = self.directives.get("timewiggle")
        by = call and read_by(Options(call, (*WIGGLE_OPTIONS, "by")))
        if not self.stratifiers:
            return by
        return combined(list(dict.fromkeys([*self.stratifiers, *map(underlying, filter(None, [by]))])))

    @property
    def functions(self) -> list[str]:
        """Return the directives that the side uses, and any of the functions of survival models."""
        used = [*self.directives, *["strata"] * bool(self.stratifiers), *["tv"] * bool(self.varying)]
        return [f"{function}()" for function in used]

    @property
    def all_terms(self) -> tuple[Term, ...]:
        return Fixed(tuple(self.parametric)), *self.terms

    @property
    def inputs(self) -> tuple[Node, ...]:
        strata = [underlying(self.strata)] if self.strata else []
        return (*(node for term in self.all_terms for node in term.inputs), *self.offsets, *strata)

    def predictor(self, table: Table, graphs: Mapping[str, Any] | None, auxiliary: str | None) -> LinearPredictor:
        """Return the linear predictor. A smooth's `by` factor is added as a main effect, unless a term has it."""
        self._check_double_bars(table)
        self._check_differences(table)
        parametric = list(self.parametric)
        if () not in parametric and any(term.needs_intercept for term in self.terms):
            parametric.append(())
        groups = [term.group for term in self.terms if isinstance(term, RandomEffects) and () in term.effects]
        strata = self.strata
        if strata and not is_factor(strata, table):
            strata = Node("call", (strata,), "C")
        for factor in (*(term.factor_needing_means(table) for term in self.terms), strata):
            if factor and [underlying(factor)] not in ([*map(underlying, product)] for product in parametric + groups):
                parametric.append((factor,))
        fixed = Fixed(tuple(sorted(parametric, key=len)), prefix=self.prefix)
        terms = [term.with_graphs({} if graphs is None else graphs) for term in self.terms]
        return LinearPredictor(Predictor((fixed, *terms)).effects, tuple(self.offsets), auxiliary)
