"""This module supplies the rows for checks and plots: the training rows, or a table that the user passes."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from nestla.data.output import row_index
from nestla.data.table import Table
from nestla.engines.fitting.fit import Fit
from nestla.errors import DataContractError
from nestla.model.problem import Problem
from nestla.model.usable_rows import rows_to_fit


class GivenRows(NamedTuple):
    """This holds the usable rows of a table, and the index of the whole table."""

    table: Table
    index: pd.Index
    are_held: bool  # by the fit

    @classmethod
    def held_by(cls, fit: Fit, table: Table, index: pd.Index) -> "GivenRows":
        assert isinstance(fit.problem, Problem)
        positions = fit.problem.positions
        return cls(table if positions.size == len(table) else table.take(positions), index, True)

    @classmethod
    def read(cls, fit: Fit, data: Any) -> "GivenRows":
        table = fit.read(data, fit.record.column_names)
        usable = rows_to_fit(fit.structure.description, table)
        assert isinstance(usable, Table)
        return cls(usable, row_index(data, len(table)), False)

    def are_fitted(self, fit: Fit) -> bool:
        """Return whether these are the training rows. A loaded fit compares their number and their deviance."""
        if self.are_held or len(self.table) != fit.problem.totals.rows:
            return self.are_held
        try:
            here = Fit(replace(fit.mode, problem=self.problem(fit)), fit.record)
        except DataContractError:  # they have levels that the fit never saw
            return False
        return bool(np.isclose(here.deviance, fit.deviance, rtol=1e-7, atol=1e-9))

    def problem(self, fit: Fit) -> Problem:
        if self.are_held and isinstance(fit.problem, Problem):
            return fit.problem
        return Problem(fit.structure, self.table, fit.problem.aliasing)


def no_rows(purpose: str) -> DataContractError:
    return DataContractError(
        f"A saved or distributed fit holds none of its rows, and {purpose} needs them. Pass them as data=."
    )
