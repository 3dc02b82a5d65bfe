"""This module expands a right-hand side to a list of products of factors (Wilkinson and Rogers 1973)."""

from collections.abc import Iterable

from nestla.formula.tree import Node

Product = tuple[Node, ...]  # The intercept is the empty product.

MAX_PRODUCTS = 10_000  # A higher limit admits larger models, but lets a mistaken power exhaust the memory.
_MOST_FORMED = 100_000  # A higher limit admits more terms that cancel, but lets expansion take seconds.


def expand(side: Node) -> list[Product]:
    """Return the terms of a right-hand side, lower orders first, with the intercept unless it is dropped."""
    expansion = _Expansion()
    terms = expansion.products(side)
    return [()] * (expansion.has_intercept is not False) + sorted(terms, key=len)


def products(node: Node) -> list[Product]:
    """Return the terms of a part of a formula, which has an intercept only if it mentions one."""
    expansion = _Expansion()
    terms = expansion.products(node)
    return [()] * (expansion.has_intercept is not None) + terms


class _Expansion:
    """An expansion keeps the intercept apart from the terms, as R does: the last 0 or 1 decides, in brackets or not.

    It counts the products that it forms, since terms that repeat or cancel cost time as well.
    """

    def __init__(self) -> None:
        self.formed = 0
        self.has_intercept: bool | None = None
        self.is_removing = False

    def products(self, node: Node) -> list[Product]:
        match node.kind:
            case "+":
                return self.sum(node.args)
            case "minus":
                return self.sum([node])
            case "()" if node.args[0].kind not in ("|", "||"):
                return self.products(node.args[0])
            case "number" if node.value in (0, 1):
                self.has_intercept = bool(node.value) != self.is_removing
                return []
            case "name" if node.value == ".":
                raise node.error("A dot does not stand for the other columns here. Name them, joined by +.")
            case "call" if node.function == "offset" and self.is_removing:
                raise node.error("An offset cannot be removed or subtracted. To subtract x, write + offset(-x).")
            case "name" | "call" | "{}" | "()":
                return [(node,)]
            case ":" | "*" | "/" | "%in%":
                return self.crossed(node, *(self.operand(node, arg) for arg in node.args))
            case "**" if isinstance(power := node.args[1].value, int) and power > 0:
                terms = base = self.operand(node, node.args[0])
                if len(base) == 1:
                    raise node.error(f"In a formula '{node.text}' is not a power. Write I({node.text}).")
                for _ in range(min(power, len(base)) - 1):
                    terms = self.interact(node, terms, base)
                return terms
            case "|" | "||":
                raise node.error("A random effect needs brackets, as in (1|group).")
        raise node.error(f"'{node.text}' is not a term. For arithmetic, write I({node.text}).")

    def operand(self, operator: Node, node: Node) -> list[Product]:
        """Return the terms on one side of an operator. R drops a 1 from a product, and formulaic multiplies by it."""
        terms = self.products(node)
        if not terms or (operator.kind in (":", "%in%") and _adds_one(node)):
            raise node.error(f"The intercept cannot be part of the product '{operator.text}'. Write out its terms.")
        return terms

    def crossed(self, node: Node, left: list[Product], right: list[Product]) -> list[Product]:
        match node.kind:
            case "*":
                return _distinct([*left, *right, *self.interact(node, left, right)])
            case "/":
                return _distinct([*left, *self.interact(node, [_all_factors(left)], right)])
        return self.interact(node, left, [_all_factors(right)] if node.kind == "%in%" else right)

    def sum(self, operands: Iterable[Node]) -> list[Product]:
        terms: dict[frozenset[Node], Product] = {}
        for operand in operands:
            if operand.kind != "minus":
                for product in self.products(operand):
                    terms.setdefault(frozenset(product), product)
                _check_count(operand, len(terms))
                continue
            self.is_removing = not self.is_removing
            for product in self.products(operand.args[0]):
                if terms.pop(frozenset(product), None) is None:
                    raise operand.error(
                        f"'{':'.join(factor.text for factor in product)}' is not among the terms before it, so it "
                        "cannot be removed. For a difference of columns, write I(a - b)."
                    )
            self.is_removing = not self.is_removing
        return list(terms.values())

    def interact(self, node: Node, left: list[Product], right: list[Product]) -> list[Product]:
        _check_count(node, len(left) * len(right))
        self.formed += len(left) * len(right)
        if self.formed > _MOST_FORMED:
            raise node.error(f"Expanding a formula may form {_MOST_FORMED:,} products, and this one forms more.")
        return _distinct(tuple(dict.fromkeys(a + b)) for a in left for b in right)


def _adds_one(node: Node) -> bool:
    if node.kind in ("+", "()"):
        return any(map(_adds_one, node.args))
    return node.kind == "number" and node.value == 1


def _all_factors(terms: list[Product]) -> Product:
    return tuple(dict.fromkeys(factor for product in terms for factor in product))


def _distinct(terms: Iterable[Product]) -> list[Product]:
    seen: dict[frozenset[Node], Product] = {}
    for product in terms:
        seen.setdefault(frozenset(product), product)
    return list(seen.values())


def _check_count(node: Node, count: int) -> None:
    if count > MAX_PRODUCTS:
        raise node.error(f"A formula may expand to {MAX_PRODUCTS:,} terms, and this one has more.")
