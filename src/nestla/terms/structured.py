"""Terms with a structured prior share the checks of their arguments and the reading of their formula calls."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar

from nestla.arguments import check_name
from nestla.formula.expressions import checked
from nestla.formula.options import Options
from nestla.formula.tree import Node
from nestla.parameters.declared import ESTIMATE, check_setting
from nestla.terms.base import Term
from nestla.terms.variables import as_expression


@dataclass(frozen=True)
class StructuredTerm(Term):
    """A term of both the formula API and the declarative API. A formula names it by its function and columns."""

    name: str

    # A subclass describes its formula call: the columns, the options with their readers, and the hyperparameters.
    takes: ClassVar[str] = "one column, the index"
    column_fields: ClassVar[tuple[str, ...]] = ("index",)
    options: ClassVar[Mapping[str, Callable[[Node], Any]]] = {}
    required: ClassVar[tuple[str, ...]] = ()
    estimated: ClassVar[tuple[str, ...]] = ("precision",)

    def __post_init__(self) -> None:
        check_name(self.name, "An effect's name")
        for column in self._columns:
            if not isinstance(column, Node):
                check_name(column, f"A column of '{self.name}'")
        if "precision" in self.estimated:
            check_setting(vars(self)["precision"], f"The precision of '{self.name}'")

    @classmethod
    def from_call(cls, call: Node, prefix: str) -> Term:
        return cls(prefix + replace(call, args=call.positional).text, **cls._arguments(call))

    @classmethod
    def _arguments(cls, call: Node) -> dict[str, Any]:
        given = Options(call, cls.options).given
        for option in cls.required:
            if option not in given:
                raise call.error(f"{call.function}() needs the option {option}=.")
        options = {option: cls.options[option](node) for option, node in given.items()}
        return cls._column_arguments(call) | options | dict.fromkeys(cls.estimated, ESTIMATE)

    @classmethod
    def _column_arguments(cls, call: Node) -> dict[str, Any]:
        if len(call.positional) != len(cls.column_fields):
            raise call.error(f"{call.function}() takes {cls.takes}.")
        return dict(zip(cls.column_fields, map(checked, call.positional), strict=True))

    def spelled_out(self, text: str) -> Term:
        return replace(self, name=text)

    @property
    def _columns(self) -> tuple[str | Node, ...]:
        return tuple(getattr(self, slot) for slot in self.column_fields)

    @property
    def inputs(self) -> tuple[Node, ...]:
        return tuple(map(as_expression, self._columns))
