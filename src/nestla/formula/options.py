"""This module reads the options of a call such as `s(x, k=10, bs="cc")`."""

from collections.abc import Callable, Collection, Mapping
from typing import Any, TypeVar

from nestla.errors import FormulaError, listing, suggestion
from nestla.formula.expressions import constant
from nestla.formula.parser import parse
from nestla.formula.tree import Node, flag, items

__all__ = ["Options", "entry_name", "entry_of", "flag", "items", "number", "positive", "whole", "word"]

Value = TypeVar("Value")


class Options:
    """This class holds the keyword arguments of a call, and refuses any that are not allowed."""

    def __init__(self, call: Node, allowed: Collection[str]) -> None:
        self.call = call
        self.given: dict[str, Node] = {}
        for arg in call.args:
            if arg.kind != "keyword":
                continue
            option = str(arg.value)
            if option not in allowed:
                raise arg.error(f"{call.function}() has no option '{option}'. {suggestion(option, allowed)}")
            if option in self.given:
                raise arg.error(f"The option '{option}' is given twice.")
            self.given[option] = arg.args[0]

    def get(self, option: str, read: Callable[[Node], Value], default: Value) -> Value:
        return read(self.given[option]) if option in self.given else default

    def each(self, option: str, read: Callable[[Node], Value], count: int) -> list[Value | None]:
        """Return an option's value for each of `count` variables. It is given once for all, or as a list."""
        if option not in self.given:
            return [None] * count
        node = self.given[option]
        nodes = items(node)
        if len(nodes) not in (1, count):
            raise node.error(f"'{option}' takes one value, or one for each of the {count} variables.")
        values = [None if item.value in ("None", "NA", "NULL") else read(item) for item in nodes]
        return values * (count // len(nodes))

    def exclusive(self, first: str, second: str) -> None:
        if first in self.given and second in self.given:
            raise self.given[second].error(f"Give '{first}' or '{second}', not both.")


def word(choices: Collection[str]) -> Callable[[Node], str]:
    """Return a reader of one of the `choices`, quoted or not."""

    def read(node: Node) -> str:
        if node.kind not in ("name", "string") or node.value not in choices:
            raise node.error(f"Expected one of {listing(choices)} here, not {node.text}.")
        return str(node.value)

    return read


def whole(lowest: int, highest: int) -> Callable[[Node], int]:
    """Return a reader of a whole number from `lowest` to `highest`, both included."""

    def read(node: Node) -> int:
        value = number(node)
        if not value.is_integer() or not lowest <= value <= highest:
            raise node.error(f"Expected a whole number from {lowest} to {highest:,} here, not {node.text}.")
        return int(value)

    return read


def positive(node: Node) -> float:
    value = number(node)
    if value <= 0:
        raise node.error(f"Expected a positive number here, not {node.text}.")
    return value


def number(node: Node) -> float:
    return constant(parse(str(node.value)) if node.kind == "string" else node)


def entry_name(argument: str, node: Node) -> Node:
    """Check the name of an entry of an `argument` of `fit`, such as `graphs`. It stands in until `entry_of`."""
    if node.kind not in ("name", "string"):
        raise node.error(f"Expected the name of an entry of {argument}= here, not {node.text}.")
    return node


def entry_of(argument: str, node: Node, entries: Mapping[str, Any], kind: str) -> Any:
    """Return the one of the `entries` of that `argument` which a formula names. An error calls it a `kind`."""
    if not isinstance(entries, Mapping):
        raise FormulaError(f"{argument} must map names to {kind}s, as in {argument}={{'{node.value}': ...}}.")
    if node.value not in entries:
        advice = suggestion(node.value, entries) if entries else f"Pass {argument}={{'{node.value}': ...}}."
        raise node.error(f"There is no {kind} named '{node.value}'. {advice}")
    return entries[str(node.value)]
