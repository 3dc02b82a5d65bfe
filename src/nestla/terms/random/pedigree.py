"""The inverse of a pedigree's additive relationship matrix, by the rules of Henderson (1976) and Quaas (1976).

The animals are numbered from 0 to n - 1, and n stands for an unknown parent.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from nestla.arguments import check_name
from nestla.data.column import Column
from nestla.data.table import Table
from nestla.errors import DataContractError, listing
from nestla.numerics.arrays import Floats, Ints
from nestla.numerics.runtime.kernel import inlined, kernel
from nestla.terms.random.known_matrix import LabelledPrecision

# Other programs write these for an unknown parent. Taken as animals, they would make all the founders siblings.
_CODES_FOR_UNKNOWN = ("", "0", "0.0", "-1", "-1.0", ".", "*", "-", "?", "na", "nan", "none", "null", "unknown")


@dataclass(frozen=True, eq=False, repr=False)
class Pedigree(LabelledPrecision):
    """The inverse of a relationship matrix, as the sparse `matrix`, with the animals' `labels` and `inbreeding`."""

    inbreeding: pd.Series


def pedigree(table: Any, *, id: str = "id", sire: str = "sire", dam: str = "dam") -> Pedigree:
    """Return the labelled sparse inverse of the additive relationship matrix, for `related(animal, precision=)`.

    It allows for inbreeding. The rows may be in any order. An unknown parent is a missing value, and a parent that has
    no row of its own is a founder.

    Args:
        table: A row for each animal.
        id: The column of the animals.
        sire: The column of their fathers.
        dam: The column of their mothers.
    """
    for name, keyword in ((id, "id"), (sire, "sire"), (dam, "dam")):
        check_name(name, keyword)
    rows = Table.read(table, [id, sire, dam])
    labels = _animals(rows, rows[id], (rows[sire], rows[dam]))
    count = len(labels)
    parents = np.full((2, count + 1), count)
    for known, column in zip(parents, (rows[sire], rows[dam]), strict=True):
        known[np.flatnonzero(~column.missing)] = column.take(~column.missing).match(labels)
    child, parent = np.tile(np.arange(count), 2), parents[:, :count].ravel()
    descent = sparse.csr_array((np.full(2 * count, 0.5), (child, parent)), (count, count + 1))[:, :count]
    _require_no_loop(descent, labels)
    inbreeding = _inbreeding(parents)
    variances = 0.5 - 0.25 * inbreeding[parents[:, :count]].sum(axis=0)  # of Mendelian sampling
    innovations = sparse.eye_array(count) - descent
    precision = sparse.csr_array(innovations.T @ sparse.diags_array(1 / variances) @ innovations)
    own = pd.Series(inbreeding[:count], labels, name="inbreeding")
    return Pedigree(labels, precision, -float(np.log(variances).sum()), 1 + float(own.mean()), own)


def _animals(rows: Table, own: Column, parents: tuple[Column, Column]) -> pd.Index:
    """Return the labels of the rows' animals, and then those of the parents that have no row."""
    if not len(rows):
        raise DataContractError("The pedigree has no rows.")
    if own.missing.any():
        raise DataContractError(f"The pedigree's '{own.name}' is missing in row {own.missing.argmax()}.")
    labels = own.labels()
    rows.require(~labels.duplicated(), own, "A pedigree needs each animal in one row only")
    for column in parents:
        known = column.take(~column.missing)
        founders = known.take(known.match(labels) < 0).labels().unique()
        if founders.dtype.kind == "f" and not (founders.to_numpy() % 1).any():  # A missing value makes integers floats.
            founders = founders.astype(np.int64)
        for code in founders[founders.astype(str).str.strip().str.lower().isin(_CODES_FOR_UNKNOWN)]:
            raise DataContractError(
                f"The pedigree's '{column.name}' holds '{code}', which is no '{own.name}'. If it marks an unknown "
                "parent, make it a missing value. If it is an animal, give it a row."
            )
        if len(founders):
            are_numbers = labels.dtype.kind in "iuf" and founders.dtype.kind in "iuf"
            labels = labels.append(founders) if are_numbers else labels.astype(str).append(founders.astype(str))
    return labels


def _require_no_loop(descent: sparse.csr_array, labels: pd.Index) -> None:
    """Refuse an animal that is its own ancestor. `descent` (n, n) links each animal to its parents."""
    from scipy.sparse.csgraph import connected_components

    components = connected_components(descent, connection="strong")[1]
    is_looped = (np.bincount(components)[components] > 1) | (descent.diagonal() > 0)
    if is_looped.any():
        loop = labels[components == components[is_looped.argmax()]]
        through = f", through {listing(loop[1:])}" if len(loop) > 1 else ", as its own parent"
        raise DataContractError(
            f"The pedigree has a loop: '{loop[0]}' is its own ancestor{through}. Correct those rows, or make a "
            "doubtful parent a missing value."
        )


def _inbreeding(parents: Ints) -> Floats:
    """Return the inbreeding coefficients (n + 1,) from the `parents` (2, n + 1). An unknown parent's is -1."""
    count = parents.shape[1] - 1
    inbreeding, has_both = np.append(np.zeros(count), -1.0), np.flatnonzero((parents < count).all(axis=0))
    offspring = has_both[np.argsort(parents[0, has_both], kind="stable")]
    starts = np.searchsorted(parents[0, offspring], np.arange(count + 1))
    _fill_inbreeding(parents, starts, offspring, np.full((4, count + 1), -1), np.zeros(count + 1), inbreeding)
    return inbreeding


@inlined
def _add_ancestry(animal: int, parents: Ints, mark: int, marks: Ints, stack: Ints, found: Ints, count: int) -> int:
    """Mark an animal and its ancestors, and add those not yet marked to the `count` in `found`, parents first."""
    marks[-1], stack[0] = mark, animal
    top = 0 if marks[animal] != mark else -1
    while top >= 0:
        own = stack[top]
        marks[own] = mark
        parent = parents[0, own] if marks[parents[0, own]] != mark else parents[1, own]
        if marks[parent] != mark:
            top += 1
            stack[top] = parent
        else:
            found[count] = own
            count, top = count + 1, top - 1
    return count


@kernel
def _fill_inbreeding(
    parents: Ints, starts: Ints, offspring: Ints, work: Ints, column: Floats, inbreeding: Floats
) -> None:
    """Find each sire's relationships to his mates in two sweeps over their ancestors (Colleau 2002).

    `offspring` are grouped by sire, and `starts` says where each group does. `work` (4, n + 1) starts at -1, and
    `column` (n + 1,) at zero.
    """
    marks, stack, order, found, size, count = work[0], work[1], work[2], work[3], column.size - 1, 0
    for animal in range(size):
        count = _add_ancestry(animal, parents, size, marks, stack, order, count)
    for sire in order[:size]:
        own = offspring[starts[sire] : starts[sire + 1]]
        if not own.size:
            continue
        count = of_sire = _add_ancestry(sire, parents, sire, marks, stack, found, 0)
        for child in own:
            count = _add_ancestry(parents[1, child], parents, sire, marks, stack, found, count)
        column[sire] = 1
        for at in range(of_sire - 1, -1, -1):
            animal = found[at]
            column[parents[0, animal]] += 0.5 * column[animal]
            column[parents[1, animal]] += 0.5 * column[animal]
            column[animal] *= 0.5 - 0.25 * (inbreeding[parents[0, animal]] + inbreeding[parents[1, animal]])
        column[size] = 0
        for animal in found[:count]:
            column[animal] += 0.5 * (column[parents[0, animal]] + column[parents[1, animal]])
        for child in own:
            inbreeding[child] = 0.5 * column[parents[1, child]]
        for animal in found[:count]:
            column[animal] = 0
