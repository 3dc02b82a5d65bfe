"""This module tests each whole term of a model, by Wald tests of type 2 or 3 (Fox and Weisberg 2019)."""

from collections.abc import Iterator

import numpy as np
import pandas as pd
from scipy import linalg, sparse

from nestla.engines.fitting.fit import Fit
from nestla.errors import ModelValidationError, listing, warn
from nestla.model.layout import Placed
from nestla.numerics.arrays import Floats
from nestla.numerics.runtime.memory import require_memory
from nestla.results.effects.terms import stratum_offsets
from nestla.results.estimates import JointEstimates, WaldTest
from nestla.results.summaries.summarise import residual_df, smooth_records

# A function is estimable if it is this near to orthogonal to the design's null space. A lower limit would mistake the
# vague prior's shrinkage of that space for a real angle.
_ORTHOGONAL = 1e-5


def anova(fit: Fit, kind: int) -> pd.DataFrame:
    """Return a test of each parametric term, and then of each smooth."""
    if isinstance(kind, bool) or kind not in (2, 3):
        raise ModelValidationError(f"type must be 2 or 3, not {kind!r}. For sequential tests use nestla.anova().")
    hidden, df = {own.view.name for own in stratum_offsets(fit)}, residual_df(fit)
    tests, reduced = dict[str, WaldTest](), list[str]()
    for placed in fit.structure.in_role("fixed"):
        for name, test, is_reduced in _parametric_tests(fit, placed, kind):
            if name not in hidden:
                tests[name] = test.with_den_df(df) if fit.uncertainty.is_conditional else test
                reduced += [name] * is_reduced
    if reduced:
        warn(
            f"Empty cells or aliased columns leave part of {listing(reduced)} without an estimate. "
            "Each test is of the part that has one, with fewer degrees of freedom."
            + " Type 2 leaves more to test."
            * (kind == 3)
        )
    for smooth in smooth_records(fit, df):
        if not np.isnan(count := smooth["reference_df"]):
            statistic = smooth["statistic"] / (count if np.isfinite(df) else 1)
            tests[smooth["name"]] = WaldTest(count, df, statistic, smooth["p_value"])
    return pd.DataFrame(list(tests.values()), pd.Index(list(tests), name="term"), WaldTest._fields, dtype=float)


def _parametric_tests(fit: Fit, placed: Placed, kind: int) -> Iterator[tuple[str, WaldTest, bool]]:
    """Yield each term's name, its test, and whether that lacks some degrees of freedom of the whole term."""
    if not (hypotheses := placed.block.hypotheses()):
        return
    size, own = placed.block.size, placed.coefficients
    require_memory(4 * size * fit.x.size + 8 * size**2, f"Testing {size:,} fixed effects")
    # The block's own coefficients are standardised, so their covariance keeps digits that the reported ones lose.
    whole = JointEstimates.of(fit, sparse.eye_array(fit.x.size, format="csr")[own], np.zeros(size))
    report, values, null = fit.report([placed])[:, own], fit.means([placed]), _null_space(fit, placed)
    separated = fit.record.separation.names if fit.record.separation else ()
    is_separated = np.isin(placed.block.coefficient_names(), separated)

    def with_values(functions: sparse.csr_array) -> Floats:
        return np.column_stack([(functions @ report).toarray(), functions @ values])

    for name, each in hypotheses.items():
        tested, higher = (each.own, each.higher) if kind == 2 else (each.marginal, each.higher[:0])
        functions = _independent_of(with_values(tested), with_values(higher), whole.covariance, null)
        test = whole.combined(functions[:, :-1])._replace(value=functions[:, -1]).wald_test()
        if (abs(each.own) @ is_separated).any():  # A Wald test has no power once an estimate runs off to infinity.
            test = test._replace(statistic=np.nan, p_value=np.nan)
        yield name, test, len(functions) < tested.shape[0]


def _null_space(fit: Fit, placed: Placed) -> Floats:
    """Return orthonormal directions (size, a) in which a block's coefficients can move and change no training row."""
    aliased, own = fit.problem.aliasing.coefficients, placed.coefficients
    aliased = aliased[(aliased >= own.start) & (aliased < own.stop)]
    units = np.zeros((fit.x.size, aliased.size))
    if not aliased.size:
        return units[own]
    units[aliased, np.arange(aliased.size)] = 1
    # The solve regresses each aliased column on those that were kept.
    fitted = fit.mode.factor.solve(fit.problem.pattern.multiply(fit.mode.point.quadratic.hessian, units))
    return np.asarray(np.linalg.qr((units - fitted)[own])[0])


def _independent_of(tested: Floats, higher: Floats, covariance: Floats, null: Floats) -> Floats:
    """Return the estimable part of the `tested` functions, less its regression on that of the `higher` ones.

    A function is a row that holds its gradient (size,) and then its value. Testing the result is comparing the models
    with and without the tested term, neither of which has the higher ones.
    """
    if len(higher):
        higher = linalg.solve_triangular(np.linalg.qr(higher[:, :-1].T, mode="r"), higher, trans="T")
        tested = tested - tested[:, :-1] @ higher[:, :-1].T @ higher
    if null.size:
        leaks, mendable = tested[:, :-1] @ null, higher[:, :-1] @ null
        tested = tested - leaks @ linalg.pinv(mendable, atol=_ORTHOGONAL) @ higher
        tested, higher = _estimable(tested, null), _estimable(higher, null)
    shared = higher[:, :-1] @ covariance
    return np.asarray(tested - np.linalg.lstsq(shared @ higher[:, :-1].T, shared @ tested[:, :-1].T)[0].T @ higher)


def _estimable(functions: Floats, null: Floats) -> Floats:
    """Return a basis of the combinations of some functions that are orthogonal to the `null` directions."""
    leaks = functions[:, :-1] @ null / np.linalg.norm(functions[:, :-1], axis=1).max(initial=1e-300)
    combinations, sizes, _ = np.linalg.svd(leaks)
    return np.asarray(combinations[:, np.count_nonzero(sizes > _ORTHOGONAL) :].T @ functions)
