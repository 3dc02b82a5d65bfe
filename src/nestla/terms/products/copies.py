"""A copy of an effect for each group."""

import numpy as np
from scipy import sparse

from nestla.errors import listing
from nestla.formula.tree import Node
from nestla.terms.base import Block
from nestla.terms.parametric.coding import Coding
from nestla.terms.precisions.base import Scaled
from nestla.terms.products.kronecker import ProductBlock
from nestla.terms.random.group_block import GroupBlock
from nestla.terms.random.grouping import Grouping
from nestla.terms.structured import GroupableTerm
from nestla.terms.temporal.ar1 import AR1, AR1Block
from nestla.terms.temporal.random_walks import RW1
from nestla.terms.training import Training


def grouped(term: GroupableTerm, copy: Block, data: Training) -> Block:
    group = term.inputs[-1]
    if term.over == "ar1":
        rho = 0.5 if term.group_rho is None else term.group_rho
        groups: Block = AR1Block(AR1(term.name, group, rho=rho), data, "group_rho")
    elif term.over == "rw1":
        groups = RW1(term.name, group).bind(data)
    else:
        groups = exchangeable(term.name, group, data, sort_as_strings=True)
    examples = data.examples(data.settled(group), with_targets=False) if copy.flat.size else None
    if examples and (unseen := np.setdiff1d(np.arange(groups.size), groups.encode(examples)[0].first)).size:
        data.settings.cautions.append(
            f"No response was observed for {listing(np.take(groups.labels(), unseen))} of '{group.text}', so their "
            f"free slopes in '{term.name}' are held at zero, and their predictions understate the uncertainty."
        )
    return ProductBlock(groups, copy, "@")


def exchangeable(name: str, index: Node, data: Training, sort_as_strings: bool = False) -> Block:
    """A standard normal effect for each level."""
    grouping = Grouping([index], data, sort_as_strings)
    identity = Scaled(sparse.eye_array(grouping.size), grouping.size, 0.0)
    return GroupBlock(name, grouping, Coding([()], data), identity, [data.variance(1.0, name)])
