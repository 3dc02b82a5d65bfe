"""Reading the matrix of a `related` effect from a file."""

from pathlib import Path
from typing import Any

from nestla.data.files.cells import Reading
from nestla.data.files.tables import read_table
from nestla.terms.random.pedigree import pedigree

_OF_PEDIGREE = dict.fromkeys(("id", "sire", "dam"), True)


def load_matrix_file(path: str | Path) -> Any:
    """Return the `pedigree` of a table with the columns id, sire and dam, or else the table labelled by its first."""
    table = read_table(Path(path), _OF_PEDIGREE, Reading())[0]
    if _OF_PEDIGREE.keys() <= set(table.columns):
        return pedigree(table)
    return table.iloc[:, 1:].set_axis(table.iloc[:, 0])
