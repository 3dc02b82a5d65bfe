"""A small seeded part of the calibration matrix, and the rules by which the matrix is scored."""

import calibration
import null_sweep
import numpy as np
import pytest
from calibration_study import LIMITS, Target, missed, run_study, simulate
from scipy import stats

import nestla

# Each is a design, a number of simulations, and the outputs to judge.
CELLS = [
    ("few-rows/poisson", 100, ["w", "test of arm", "contrast", "mean", "new response"]),
    ("strong-smooth/gaussian", 60, ["band", "test of s(u)"]),
    ("equal-clusters/gaussian", 400, ["test of arm", "contrast"]),
    ("small-groups/binary-pairs", 50, ["w", "Intercept"]),
    ("small-groups/poisson", 40, ["Intercept"]),
    ("split-plot/poisson", 40, ["contrast"]),
    ("random-slopes/gaussian", 40, ["contrast"]),
    ("weak-smooth/binary", 40, ["band"]),
    ("further/zi-nbinomial", 40, ["test of zero:arm"]),
    ("recording/sampling-weights", 40, ["w", "test of arm", "contrast", "mean"]),
    ("recording/whole-years", 30, ["contrast", "mean"]),
    ("integrated/binomial-sd-3", 40, ["sd(1|g)"]),
]


@pytest.mark.parametrize(("name", "simulations", "outputs"), CELLS, ids=[name for name, *_ in CELLS])
def test_intervals_cover_and_tests_hold_their_level(name, simulations, outputs):
    """A cell whose true rate is within the matrix's limits passes these bounds with a probability of at least 99%."""
    outcomes, _ = calibration.run_batch(name, range(simulations))
    cells = {cell.output: cell for cell in calibration.cells_of(name, outcomes)}
    for output in outputs:
        fewest, most = stats.binom.ppf([0.005, 0.995], simulations, LIMITS[cells[output].kind])
        assert fewest <= round(cells[output].rate * simulations, 6) <= most, output


@pytest.mark.parametrize("name", calibration.NAMES)
def test_every_design_gives_all_its_outputs(name):
    (outcome,), _ = calibration.run_batch(name, range(1, 2))
    assert outcome.failures == []
    assert all(outcome.misses.values())


def test_a_separated_zero_part_leaves_a_mean_its_interval():
    (outcome,), _ = calibration.run_batch("further/zi-nbinomial", range(178, 179))
    assert outcome.failures == []


def test_a_slope_is_scored_as_least_squares_would_be():
    found, expected = [], []
    for seed in range(60):
        table = simulate("few-rows/gaussian", seed).table
        design = np.column_stack([table.w, table.arm, np.ones(10)])
        estimates, squares, *_ = np.linalg.lstsq(design, table.y)
        error = np.sqrt(squares[0] / 7 * np.linalg.inv(design.T @ design)[0, 0])
        expected.append(float(abs(estimates[0] - 0.5) > stats.t.ppf(0.975, 7) * error))
        found += run_study("few-rows/gaussian", seed).misses["w"]
    assert found == expected
    assert any(expected)


def test_a_failed_fit_misses_in_every_output(monkeypatch):
    def fail(*_, **__):
        raise nestla.InferenceError("No mode.")

    monkeypatch.setattr(nestla, "fit", fail)
    outcome = run_study("map/poisson", 0)
    assert outcome.misses == {output: [1] for output in simulate("map/poisson", 0).targets}
    assert "No mode." in outcome.failures[0]


def test_a_nan_misses_and_a_band_misses_in_part():
    assert missed(Target(None), np.nan) == missed(Target(0.0), (np.nan, 1)) == 1
    assert missed(Target(np.arange(4.0), "band"), (np.zeros(4), np.full(4, 2))) == 0.25


def test_the_report_counts_and_lists_the_cells_that_fail():
    rates = {"w": ("exact", 0.07), "contrast": ("exact", 0.02), "band": ("band", 0.02), "mean": ("band", 0.12)}
    cells = [calibration.Cell(output, kind, rate, 0.01, 1.0) for output, (kind, rate) in rates.items()]
    sweep = [calibration.Cell("test of null covariates", "exact", 0.05, 0.01, 1e-7)]
    run = {"fits": 1000, "seconds": 30.0, "failures": []}
    text = calibration.report({"map/poisson": run | {"cells": cells}, "null-sweep/beta": run | {"cells": sweep}})
    assert "2 of 5 cells pass (40.0%). Intervals that cover under 90%: 1." in text
    assert "- map/poisson, `contrast`: covers 98.0% ± 2.0 (wanted 93.0 to 97.0)" in text
    assert "with a p-value of 1.0e-07" in text


@pytest.mark.parametrize(("family", "seed"), [("quasipoisson", 121), ("quasibinomial", 145)])
def test_zeros_do_not_let_a_field_take_the_place_of_a_quasi_dispersion(family, seed):
    (outcome,), _ = calibration.run_batch(f"null-sweep/families/{family}", range(seed, seed + 1))
    assert outcome.failures == []
    assert outcome.least_p_value > 1e-3


def test_a_truncated_mean_does_not_run_off_with_its_dispersion():
    (outcome,), _ = calibration.run_batch("null-sweep/families/hurdle-nbinomial", range(201, 202))
    assert outcome.failures == []
    assert outcome.least_p_value > 1e-3


def test_a_size_that_crawls_along_a_level_valley_gives_a_fit():
    table, formula, options = null_sweep.null_case("null-sweep/families/hurdle-nbinomial", 104)
    summary = nestla.fit(table, formula, **options).summary()
    assert all(record["p_value"] > 0.05 for record in summary.fixed_effects if "null" in record["name"])


def test_a_series_that_took_all_the_noise_keeps_a_band():
    # In these simulations sigma is estimated as zero, and a band without the allowance covers under half of the rows.
    misses = [run_study("series/gaussian", seed).misses["band"] for seed in (19, 24, 32, 35, 37)]
    assert np.mean(misses) < 0.3


def test_a_scale_that_could_fall_to_zero_stops_short_and_says_so():
    table, formula, options = null_sweep.null_case("null-sweep/other-classes", 74)
    summary = nestla.fit(table, formula, **options).summary()
    assert any("not its optimum" in note for note in summary.notes)
    assert all(record["p_value"] > 0.05 for record in summary.fixed_effects if "null" in record["name"])


@pytest.mark.parametrize("seed", [29, 40, 187])
def test_a_changing_effect_gains_nothing_from_a_negative_hazard_after_late_entry(seed):
    outcome = null_sweep.run_null_case("null-sweep/survival/tv", seed)
    assert outcome.failures == []
    assert outcome.least_p_value > 1e-3


def test_a_relative_scale_beside_an_effect_for_each_row_is_refused():
    rng = np.random.default_rng(5)
    table = {"t": np.arange(40), "v": rng.normal(size=40), "g": np.arange(40) % 3}
    table["y"] = np.exp(0.2 * np.cumsum(rng.normal(size=40)))
    with pytest.raises(nestla.OptimizationError, match="pass through every row"):
        nestla.fit(table, "y ~ ar1(t)", transformation_normal=True, noise_formula="v + (1|g)")
