"""This module expands a right-hand side to a list of products of factors (Wilkinson and Rogers 1973)."""

from collections.abc import Iterable

from nestla.formula.tree import Node

Product = tuple[Node, ...]  # The intercept is the empty product.

MAX_PRODUCTS = 10_000  # A higher limit admits larger models, but lets a mistaken power exhaust the memory.
_MOST_FORMED = 100_000  # A higher limit admits more terms that cancel, but lets expansion take seconds.


def expand(side: Node) -> list[Product]:
    """Return the terms of a right-hand side, lower orders first, with the intercept unless it is dropped."""
    return sorted(_Expansion().sum(side.args if side.kind == "+" else (side,), [()]), key=len)


def products(node: Node) -> list[Product]:
    """Return the terms of a part of a formula, which has no implicit intercept."""
    return _Expansion().products(node)


class _Expansion:
    """An expansion counts the products that it forms, since terms that repeat or cancel cost time as well."""

    def __init__(self) -> None:
        self.formed = 0

    def products(self, node: Node) -> list[Product]:
        match node.kind:
            case "+":
                return self.sum(node.args, [])
            case "()" if node.args[0].kind not in ("|", "||"):
                return self.products(node.args[0])
            case "number" if node.value == 1:
                return [()]
            case "name" | "call" | "{}" | "()":
                return [(node,)]
            case ":":
                return self.interact(node, *map(self.products, node.args))
            case "*":
                left, right = map(self.products, node.args)
                return _distinct([*left, *right, *self.interact(node, left, right)])
            case "/":
                left, right = map(self.products, node.args)
                outer = tuple(dict.fromkeys(factor for product in left for factor in product))
                return _distinct([*left, *self.interact(node, [outer], right)])
            case "**" if isinstance(power := node.args[1].value, int) and power > 0:
                terms = base = self.products(node.args[0])
                if len(base) == 1:
                    raise node.error(f"In a formula '{node.text}' is not a power. Write I({node.text}).")
                for _ in range(min(power, len(base)) - 1):
                    terms = self.interact(node, terms, base)
                return terms
            case "|" | "||":
                raise node.error("A random effect needs brackets, as in (1|group).")
        raise node.error(f"'{node.text}' is not a term. For arithmetic, write I({node.text}).")

    def sum(self, operands: Iterable[Node], start: list[Product]) -> list[Product]:
        terms = {frozenset(product): product for product in start}
        for operand in operands:
            removing = operand.kind == "minus"
            node = operand.args[0] if removing else operand
            is_zero = node.kind == "number" and node.value == 0
            for product in [()] if is_zero else self.products(node):
                if removing != is_zero:
                    terms.pop(frozenset(product), None)
                else:
                    terms.setdefault(frozenset(product), product)
            _check_count(operand, len(terms))
        return list(terms.values())

    def interact(self, node: Node, left: list[Product], right: list[Product]) -> list[Product]:
        _check_count(node, len(left) * len(right))
        self.formed += len(left) * len(right)
        if self.formed > _MOST_FORMED:
            raise node.error(f"Expanding a formula may form {_MOST_FORMED:,} products, and this one forms more.")
        return _distinct(tuple(dict.fromkeys(a + b)) for a in left for b in right)


def _distinct(terms: Iterable[Product]) -> list[Product]:
    seen: dict[frozenset[Node], Product] = {}
    for product in terms:
        seen.setdefault(frozenset(product), product)
    return list(seen.values())


def _check_count(node: Node, count: int) -> None:
    if count > MAX_PRODUCTS:
        raise node.error(f"A formula may expand to {MAX_PRODUCTS:,} terms, and this one has more.")
