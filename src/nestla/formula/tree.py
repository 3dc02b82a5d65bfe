"""This module defines the syntax tree of a formula."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property

from nestla.errors import FormulaError

NAME = r"(?:[^\W\d]|\.(?!\d))[\w.]*"
PIECEWISE = ("cut", "piecewise")  # Only the first argument of these is computed from columns.
_SHOWN = 60  # An error shows this many characters on each side. More give context, but wrap in a terminal.


@dataclass(frozen=True)
class Node:
    """A node is a name, number, string, call, keyword, list, bracket or operator, with its place in the text.

    A `+` holds any number of operands, among which a `minus` marks one that is subtracted. A `learned` node holds the
    arithmetic that stands for a call such as `scale(x)`, and keeps that call's text as its value.
    """

    kind: str
    args: tuple["Node", ...] = ()
    value: str | float = ""
    source: str = field(default="", compare=False, repr=False)
    position: int = field(default=0, compare=False, repr=False)

    def __getstate__(self) -> dict[str, object]:
        """Leave out the node's place in the text, which is needed only for errors while a formula is read."""
        return {"kind": self.kind, "args": self.args, "value": self.value}

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def _hash(self) -> int:
        return hash((self.kind, self.args, self.value))

    @cached_property
    def depth(self) -> int:
        return 1 + max((arg.depth for arg in self.args), default=0)

    @cached_property
    def text(self) -> str:
        """Return the node as formulaic spells it, which is how coefficients are named."""
        return str(self.value) if self.kind == "name" else self._code

    @cached_property
    def _code(self) -> str:
        args = [arg._code for arg in self.args]
        match self.kind:
            case "name":
                return str(self.value) if re.fullmatch(NAME, str(self.value)) else f"`{self.value}`"
            case "number" | "string":
                return repr(self.value)
            case "learned":
                return str(self.value)
            case "call":
                return f"{self.value}({', '.join(args)})"
            case "keyword":
                return f"{self.value}={args[0]}"
            case "list":
                return f"[{', '.join(args)}]"
            case "()":
                return f"({args[0]})"
            case "{}":
                return args[0]
            case "minus":
                return f"-{args[0]}"
            case "+":
                later = zip(self.args[1:], args[1:], strict=True)
                return args[0] + "".join(
                    f" - {code[1:]}" if arg.kind == "minus" else f" + {code}" for arg, code in later
                )
        return ":".join(args) if self.kind == ":" else f" {self.kind} ".join(args)

    @property
    def function(self) -> str | None:
        """Return the name of the function called, without any `np.` before it, or None if this is not a call."""
        return str(self.value).removeprefix("np.").removeprefix("numpy.") if self.kind == "call" else None

    @property
    def positional(self) -> tuple["Node", ...]:
        return tuple(arg for arg in self.args if arg.kind != "keyword")

    def walk(self) -> Iterator["Node"]:
        """Yield this node and all below it, but for the breaks and lists of values that some functions take."""
        yield self
        for arg in self.args[:1] if self.kind == "%in%" or self.function in PIECEWISE else self.args:
            yield from arg.walk()

    def error(self, message: str) -> FormulaError:
        """Return an error that points at this node's place in its formula."""
        start = max(self.position - _SHOWN, 0)
        shown = re.sub(r"\s", " ", self.source[start : self.position + _SHOWN])
        return FormulaError(f"{message}\n  {shown}\n  {' ' * (self.position - start)}^" if shown else message)


def name(column: str) -> Node:
    return Node("name", value=column)


def number(value: float) -> Node:
    return Node("number", value=float(value))


def items(node: Node) -> tuple[Node, ...]:
    """Return the members of `[a, b]` or `c(a, b)`. Any other node is its own only member."""
    return node.args if node.kind == "list" or node.function == "c" else (node,)


def flag(node: Node) -> bool:
    spelled = str(node.value).lower()
    if spelled not in ("true", "false"):
        raise node.error(f"Expected true or false here, not '{node.text}'.")
    return spelled == "true"
