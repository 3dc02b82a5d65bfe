"""This module parses a formula's text into a tree, by precedence climbing."""

import re
from dataclasses import replace
from functools import partial

from nestla.errors import FormulaError
from nestla.formula.tree import NAME, Node

MAX_LENGTH = 100_000  # A higher limit admits longer formulas, which take longer to parse or refuse.
MAX_DEPTH = 50  # A higher limit admits deeper nesting, but comes nearer to Python's recursion limit.

_TOKEN = re.compile(
    rf"""(?P<number> (?> \d+\.?\d* | \.\d+ ) (?:[eE][+-]?\d+)? ) (?![\w.])
    | (?P<name> {NAME} )
    | `(?P<quoted> [^`]+ )`
    | (?P<string> "[^"]*" | '[^']*' )
    | (?P<symbol> \*\* | // | %% | %/% | %in% | \|\| | [=!<>]= | [-+*/:^%|&~<>=,()\[\]{{}}] )
    | (?P<other> \S )""",
    re.VERBOSE,
)
_BINDING = {
    "~": 1, "|": 2, "||": 2, "&": 3, "==": 4, "!=": 4, "<": 4, "<=": 4, ">": 4, ">=": 4,
    "+": 5, "-": 5, "*": 6, "/": 6, "//": 6, "%": 6, "%%": 7, "%/%": 7, "%in%": 7, ":": 8, "**": 9,
}  # fmt: skip
_SIGN_BINDING = 7
_SPELLINGS = {"^": "**"}
# R's operators bind more tightly than `*`, and Python's, which the tree holds, do not.
_PYTHON_OPERATORS = {"%%": "%", "%/%": "//"}
_CLOSING = {"(": ")", "{": "}", "[": "]"}


def parse(text: str) -> Node:
    if not isinstance(text, str):
        raise FormulaError(f"A formula must be a string, not a {type(text).__name__}.")
    if len(text) > MAX_LENGTH:
        raise FormulaError(f"A formula may have {MAX_LENGTH:,} characters, and this one has {len(text):,}.")
    parser = _Parser(text)
    tree = parser.expression(0, 0)
    parser.expect("end")
    return tree


def parse_right_side(text: str) -> Node:
    """Parse a formula that has no response, with or without its `~`."""
    tree = parse(re.sub(r"^(\s*)~", r"\1 ", text) if isinstance(text, str) else text)
    if tree.kind == "~":
        raise tree.error("Give only the right-hand side here, with no response.")
    return tree


def _tokens(text: str) -> list[Node]:
    tokens = []
    for match in _TOKEN.finditer(text):
        kind = str(match.lastgroup)
        spelled, token = match[kind], partial(Node, source=text, position=match.start())
        if kind == "other" or (kind == "name" and (spelled.startswith("__") or ".__" in spelled)):
            raise token(kind).error(f"'{spelled}' cannot stand in a formula. Put an unusual column name in backticks.")
        if kind == "symbol":
            tokens.append(token(_SPELLINGS.get(spelled, spelled)))
        elif kind == "number":
            tokens.append(
                token(kind, value=int(spelled) if spelled.isdigit() and len(spelled) < 40 else float(spelled))
            )
        elif kind == "string":
            tokens.append(token(kind, value=spelled[1:-1]))
        else:
            tokens.append(token("name", value=spelled))
    return [*tokens, Node("end", source=text, position=len(text))]


class _Parser:
    def __init__(self, text: str) -> None:
        self.pending = _tokens(text)[::-1]

    @property
    def next(self) -> Node:
        return self.pending[-1]

    def expect(self, kind: str) -> None:
        if self.next.kind != kind:
            wanted = "an operator such as '+'" if kind == "end" else f"'{kind}'"
            raise self.next.error(f"Expected {wanted} here.")
        self.pending.pop()

    def expression(self, binding: int, depth: int) -> Node:
        """Read for as long as the operators bind more tightly than `binding`."""
        left = self.operand(depth)
        while _BINDING.get(self.next.kind, 0) > binding:
            if self.next.kind in ("+", "-"):
                left = self.sum(left, depth)
            else:
                operator = self.pending.pop()
                right_to_left = operator.kind == "**"
                right = self.expression(_BINDING[operator.kind] - right_to_left, depth + 1)
                if _BINDING[operator.kind] == _BINDING["*"] and right.kind in _PYTHON_OPERATORS.values():
                    right = replace(right, kind="()", args=(right,))  # Its text must mean what the tree does.
                left = replace(operator, kind=_PYTHON_OPERATORS.get(operator.kind, operator.kind), args=(left, right))
            _check_depth(left, left.depth)
        return left

    def sum(self, first: Node, depth: int) -> Node:
        operands = [first]
        while self.next.kind in ("+", "-"):
            sign = self.pending.pop()
            operand = self.expression(_BINDING["+"], depth + 1)
            operands.append(operand if sign.kind == "+" else replace(sign, kind="minus", args=(operand,)))
        return Node("+", tuple(operands), source=first.source, position=first.position)

    def operand(self, depth: int) -> Node:
        token = self.pending.pop()
        _check_depth(token, depth)
        match token.kind:
            case "name" if self.next.kind == "(":
                self.pending.pop()
                return replace(token, kind="call", args=self.arguments(")", depth))
            case "name" | "number" | "string":
                return token
            case "+":
                return self.expression(_SIGN_BINDING, depth + 1)
            case "-":
                return replace(token, kind="minus", args=(self.expression(_SIGN_BINDING, depth + 1),))
            case "[":
                return replace(token, kind="list", args=self.arguments("]", depth))
            case "(" | "{":
                inner = self.expression(_BINDING["~"], depth + 1)
                self.expect(_CLOSING[token.kind])
                return replace(token, kind=token.kind + _CLOSING[token.kind], args=(inner,))
        raise token.error("Expected a column, a number or a function here.")

    def arguments(self, closing: str, depth: int) -> tuple[Node, ...]:
        arguments: list[Node] = []
        while self.next.kind != closing:
            if arguments:
                self.expect("," if self.next.kind == "," else closing)
            argument = self.expression(_BINDING["~"], depth + 1)
            if argument.kind == "name" and self.next.kind == "=":
                self.pending.pop()
                argument = replace(argument, kind="keyword", args=(self.expression(_BINDING["~"], depth + 1),))
            arguments.append(argument)
        self.pending.pop()
        return tuple(arguments)


def _check_depth(node: Node, depth: int) -> None:
    if depth > MAX_DEPTH:
        raise node.error(f"A formula may be nested {MAX_DEPTH} deep, and this one goes deeper.")
