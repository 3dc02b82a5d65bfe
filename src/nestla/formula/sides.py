"""From the two sides of a formula to a response, terms and offsets."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from nestla.data.table import Table
from nestla.families.links import LINKS
from nestla.model.description import LinearPredictor
from nestla.syntax.algebra import Product, expand
from nestla.syntax.expressions import checked
from nestla.syntax.options import Options, word
from nestla.syntax.tree import Node
from nestla.terms import CALLABLE_TERMS, Fixed, RandomEffects
from nestla.terms.base import Predictor, Term
from nestla.terms.factor_smooth import FactorSmooth
from nestla.terms.variables import FACTOR_FUNCTIONS, underlying

_TERMS = {function: term for term in CALLABLE_TERMS for function in term.functions}
_STANDALONE = (*_TERMS, "offset", "link")


def read_response(node: Node) -> tuple[Node, Node | None]:
    """The response, and the trials if it is `cbind(successes, failures)`."""
    if node.function != "cbind":
        return checked(node, ("cbind",)), None
    if len(node.args) != 2:
        raise node.error("cbind() takes the successes and the failures.")
    return checked(node.args[0]), checked(Node("+", node.args))


@dataclass
class RightSide:
    prefix: str
    parametric: list[Product] = field(default_factory=list)
    terms: list[Term] = field(default_factory=list)
    offsets: list[Node] = field(default_factory=list)
    link: str | None = None
    names: dict[str, list[str]] = field(default_factory=dict)  # each term's text, to the short names that it gives

    @classmethod
    def read(cls, tree: Node, prefix: str = "") -> "RightSide":
        side = cls(prefix)
        for product in expand(tree):
            special = [node for node in product if node.function in _STANDALONE or node.kind == "()"]
            if special and len(product) > 1:
                raise special[0].error(
                    f"{special[0].text} cannot be part of an interaction. A smooth varies with a column through by=."
                )
            if special:
                side._add(special[0])
            else:
                side.parametric.append(tuple(node for node in product if underlying(node, _STANDALONE)))
        side._tell_apart()
        return side

    def _tell_apart(self) -> None:
        """Terms that differ only in their options go by their whole text."""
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
        elif node.function == "link":
            Options(node, ("type",))
            if len(node.args) != 1 or self.link or self.prefix:
                raise node.error("The main formula can name one link, as in link(type=probit).")
            self.link = word(LINKS)(node.args[0].args[0] if node.args[0].kind == "keyword" else node.args[0])
        else:
            terms = (
                RandomEffects.from_bar(node.args[0], self.prefix)
                if node.function is None
                else [_TERMS[node.function].from_call(node, self.prefix)]
            )
            self.terms += terms
            self.names[self.prefix + node.text] = [term.name for term in terms]

    @property
    def inputs(self) -> tuple[Node, ...]:
        terms = (Fixed(tuple(self.parametric)), *self.terms)
        return (*(node for term in terms for node in term.inputs), *self.offsets)

    @property
    def labels(self) -> list[Node]:
        """The columns that serve as labels, even if they hold numbers."""
        groups = [node for term in self.terms if isinstance(term, RandomEffects) for node in term.group]
        groups += [term.group for term in self.terms if isinstance(term, FactorSmooth)]
        factors = [node for product in self.parametric for node in product if node.function in FACTOR_FUNCTIONS]
        return [node for node in map(underlying, groups + factors) if node.kind == "name"]

    def predictor(self, table: Table, graphs: Mapping[str, Any] | None, dispersion: str | None) -> LinearPredictor:
        """A factor that a smooth is split by gets its means, unless some term gives them already."""
        parametric = list(self.parametric)
        groups = [term.group for term in self.terms if isinstance(term, RandomEffects) and () in term.effects]
        for term in self.terms:
            factor = term.factor_needing_means(table)
            if factor and [underlying(factor)] not in ([*map(underlying, product)] for product in parametric + groups):
                parametric.append((factor,))
        fixed = Fixed(tuple(sorted(parametric, key=len)), prefix=self.prefix)
        terms = [term.with_graphs({} if graphs is None else graphs) for term in self.terms]
        return LinearPredictor(Predictor((fixed, *terms)).effects, tuple(self.offsets), dispersion)
