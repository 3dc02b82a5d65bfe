"""This module gives a fit whichever adjustment of its standard errors the user asked for."""

from nestla.data.source import Source
from nestla.data.table import Table
from nestla.engines.fitting.clusters import cluster_sandwich
from nestla.engines.fitting.fit import Fit, FitRecord
from nestla.engines.fitting.kenward_roger import kenward_roger
from nestla.engines.fitting.sandwich import sandwich
from nestla.errors import UnsupportedEngineError
from nestla.model.description import Description
from nestla.model.problem import Problem

# Independent rows are treated as clusters, with degrees of freedom from their leverages, up to this many rows times
# squared coefficients. Beyond, they get the same standard errors in one sparse pass. A higher limit is slower.
_MOST_DENSE_WORK = 2e7
_MOST_DENSE_ROWS = 20_000  # The same limit, for the rows alone.


def require_rows_at_hand(description: Description, observed: Source) -> None:
    """Refuse clusters whose rows are spread over Spark's executors."""
    if description.estimator.cluster and not isinstance(observed, Table):
        raise UnsupportedEngineError(
            "cluster needs all of a cluster's rows together, so Spark's executors cannot use it. Raise "
            "max_driver_rows to fit on the driver, or use robust=True."
        )


def adjusted(fit: Fit, problem: Problem, observed: Source) -> FitRecord:
    """Return a fit's record with its sandwich or Kenward-Roger adjustment, if it is to have one."""
    record, estimator, rows = fit.record, problem.structure.description.estimator, problem.totals.rows
    if estimator.is_kenward_roger:
        assert record.theta_uncertainty
        uncertainty, adjustment = kenward_roger(problem, fit.mode, record.theta_uncertainty)
        return record._replace(theta_uncertainty=uncertainty, adjustment=adjustment)
    if not estimator.has_sandwich:
        return record
    is_small = rows <= _MOST_DENSE_ROWS and rows * fit.x.size**2 <= _MOST_DENSE_WORK
    if isinstance(observed, Table) and (estimator.cluster or is_small or problem.dependence):
        return record._replace(adjustment=cluster_sandwich(problem, fit, observed))
    return record._replace(sandwich=sandwich(problem, fit.mode))
