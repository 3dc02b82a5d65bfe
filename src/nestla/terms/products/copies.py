"""The option `group=` gives each group its own copy of an effect."""

from abc import abstractmethod
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

import numpy as np

from nestla.arguments import check_choice, check_name
from nestla.errors import ModelValidationError, listing
from nestla.formula.expressions import checked
from nestla.formula.options import word
from nestla.formula.tree import Node
from nestla.parameters.declared import ESTIMATE, Setting, check_setting
from nestla.terms.base import Block
from nestla.terms.products.kronecker import ProductBlock
from nestla.terms.products.varying import VaryingTerm
from nestla.terms.random.group_block import ExchangeableBlock
from nestla.terms.random.grouping import Grouping
from nestla.terms.temporal.ar1 import AR1Block
from nestla.terms.temporal.random_walks import RW1Block
from nestla.terms.training import Training
from nestla.terms.variables import Factor, as_expression

LINKS_BETWEEN_GROUPS = ("iid", "ar1", "rw1")


@dataclass(frozen=True)
class GroupableTerm(VaryingTerm):
    """A term of which each level of `group` can have a copy. `over` says how the copies are correlated."""

    group: str | Node | None = field(default=None, kw_only=True)
    over: str = field(default="iid", kw_only=True)
    group_rho: Setting | None = field(default=None, kw_only=True)

    options: ClassVar = {**VaryingTerm.options, "group": checked, "over": word(LINKS_BETWEEN_GROUPS)}

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.group, Node | None):
            check_name(self.group, f"The group of '{self.name}'")
        check_choice(self.over, "over", LINKS_BETWEEN_GROUPS)
        if self.group is None and self.over != "iid":
            raise ModelValidationError(f"'{self.name}' has over='{self.over}', which needs a group.")
        if self.group is not None and as_expression(self.group) in map(as_expression, self._columns):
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

    def copies(self, data: Training) -> int:
        """Return the number of groups, which is 1 without `group`."""
        return 1 if self.group is None else len(Factor.learn(self.inputs[-1], data).levels)

    @abstractmethod
    def bind_one(self, data: Training) -> Block:
        """Return the block of a single copy. Its first hyperparameter must be its variance."""

    def bind_effect(self, data: Training) -> Block:
        copy = self.bind_one(data)
        return copy if self.group is None else self._grouped(copy, replace(data, multiplier=1.0))

    def _grouped(self, copy: Block, data: Training) -> Block:
        group = self.inputs[-1]
        if self.over == "ar1":
            rho = 0.5 if self.group_rho is None else self.group_rho
            groups: Block = AR1Block.learn(self.name, group, 1.0, rho, data, "group_rho")
        elif self.over == "rw1":
            groups = RW1Block.learn(self.name, group, 1.0, data)
        else:
            groups = exchangeable(self.name, group, data, sort_as_strings=True)
        examples = data.examples(data.settled(group), with_targets=False) if copy.flat.size else None
        if examples and (unseen := np.setdiff1d(np.arange(groups.size), groups.encode(examples)[0].first)).size:
            data.settings.warnings.append(
                f"No response was observed for {listing(np.take(groups.labels(), unseen))} of '{group.text}', so their "
                f"free slopes in '{self.name}' are held at zero, and their predictions understate the uncertainty."
            )
        return ProductBlock.of(groups, copy, "@")


def exchangeable(name: str, index: Node, data: Training, sort_as_strings: bool = False) -> Block:
    """Return a block with an independent standard normal effect for each level of `index`."""
    return ExchangeableBlock(name, Grouping.learn([index], data, sort_as_strings), data.variance(1.0, name))
