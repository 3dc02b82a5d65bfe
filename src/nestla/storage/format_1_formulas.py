"""Format 1 kept only the text of a `Fixed` formula. This module expands that text by the rules of its time.

They differ from today's in that the intercept was a term like any other, `%%` bound as `%` does, and removing a term
that was not there did nothing. Like the rest of format 1, they never change.
"""

import re

from nestla.formula.algebra import MAX_PRODUCTS, Product
from nestla.formula.parser import parse_right_side
from nestla.formula.tree import Node
from nestla.numerics.arrays import require


def released_products(text: str) -> tuple[Product, ...]:
    """Return the terms of a right-hand side, lower orders first."""
    side = parse_right_side(re.sub(r"""(`[^`]*`|"[^"]*"|'[^']*')|%%""", lambda found: found[1] or "%", text))
    return tuple(sorted(_sum(side.args if side.kind == "+" else (side,), [()]), key=len))


def _sum(operands: tuple[Node, ...], terms: list[Product]) -> list[Product]:
    for operand in operands:
        node = operand.args[0] if operand.kind == "minus" else operand
        is_zero = node.kind == "number" and node.value == 0
        own = [()] if is_zero else _terms(node)
        if (operand.kind == "minus") == is_zero:
            terms = _unique(terms + own)
        else:
            removed = set(map(frozenset, own))
            terms = [term for term in terms if frozenset(term) not in removed]
    return terms


def _terms(node: Node) -> list[Product]:
    if node.kind in ("+", "()"):
        return _sum(node.args, [])
    if node.kind == "**":
        terms = base = _terms(node.args[0])
        for _ in range(min(int(node.args[1].value), len(base)) - 1):
            terms = _crossed(terms, base)
        return terms
    if node.kind not in (":", "*", "/"):
        return [()] if node.kind == "number" else [(node,)]
    left, right = map(_terms, node.args)
    if node.kind == "/":
        return _unique(left + _crossed([sum(left, ())], right))
    return _unique((left + right) * (node.kind == "*") + _crossed(left, right))


def _crossed(left: list[Product], right: list[Product]) -> list[Product]:
    require(len(left) * len(right) <= MAX_PRODUCTS, "a formula has too many terms")
    return _unique([tuple(dict.fromkeys(a + b)) for a in left for b in right])


def _unique(terms: list[Product]) -> list[Product]:
    """Keep the first of any terms that have the same factors."""
    first = {frozenset(term): term for term in reversed(terms)}
    return list(dict.fromkeys(first[frozenset(term)] for term in terms))
