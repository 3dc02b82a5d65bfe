"""What the effects with a structured prior share: their arguments, their formula calls, and groups."""

from abc import abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

from nestla.arguments import check_choice, check_name
from nestla.errors import ModelValidationError
from nestla.formula.expressions import checked
from nestla.formula.options import Options, word
from nestla.formula.tree import Node
from nestla.parameters.declared import ESTIMATE, Setting, check_setting
from nestla.terms.base import Block, Term
from nestla.terms.training import Training
from nestla.terms.variables import as_expression

LINKS_BETWEEN_GROUPS = ("iid", "ar1", "rw1")


@dataclass(frozen=True)
class StructuredTerm(Term):
    """An effect that both front doors offer. A formula names it by its function and columns alone."""

    name: str

    # What a formula's call is made of: the columns, the options with their readers, and the parameters.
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


@dataclass(frozen=True)
class GroupableTerm(StructuredTerm):
    """With `group`, each group has a copy of the effect. `over` says how the copies are linked."""

    group: str | Node | None = field(default=None, kw_only=True)
    over: str = field(default="iid", kw_only=True)
    group_rho: Setting | None = field(default=None, kw_only=True)

    options: ClassVar[Mapping[str, Callable[[Node], Any]]] = {"group": checked, "over": word(LINKS_BETWEEN_GROUPS)}

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.group, Node | None):
            check_name(self.group, f"The group of '{self.name}'")
        check_choice(self.over, "over", LINKS_BETWEEN_GROUPS)
        if self.group is None and self.over != "iid":
            raise ModelValidationError(f"'{self.name}' has over='{self.over}', which needs a group.")
        if self.group is not None and as_expression(self.group) in super().inputs:
            raise ModelValidationError(f"'{self.name}' cannot be grouped by its own index.")
        if self.group_rho is not None:
            if self.over != "ar1":
                raise ModelValidationError(f"'{self.name}' has a group_rho, which needs over='ar1'.")
            check_setting(self.group_rho, f"The group_rho of '{self.name}'", -1, 1)

    @classmethod
    def _arguments(cls, call: Node) -> dict[str, Any]:
        arguments = super()._arguments(call)
        return arguments | {"group_rho": ESTIMATE if arguments.get("over") == "ar1" else None}

    @property
    def inputs(self) -> tuple[Node, ...]:
        return super().inputs + (() if self.group is None else (as_expression(self.group),))

    @property
    def label_inputs(self) -> tuple[Node, ...]:
        return () if self.group is None else (as_expression(self.group),)

    @abstractmethod
    def bind_one(self, data: Training) -> Block:
        """One copy. Its first parameter is its variance."""

    def bind(self, data: Training) -> Block:
        from nestla.terms.products.copies import grouped  # the links between groups are themselves such terms

        return self.bind_one(data) if self.group is None else grouped(self, self.bind_one(data), data)
