"""The corpus of files that release 0.1.0 saved, the questions that they are asked, and what that release answered."""

import gzip
import json
import warnings
from functools import cache, partial
from pathlib import Path

import numpy as np
import pandas as pd
from numpy.testing import assert_allclose

import nestla

CORPUS = Path(__file__).parent / "storage" / "format-1" / "corpus"
RECORDED = json.loads(gzip.decompress((CORPUS / "answers.json.gz").read_bytes()))
KNOWN = 5  # the first rows of each table were fitted; the others have new levels, times and places
MOST = 12  # of a longer list of numbers, so many are kept, evenly spaced


def thinned(values):
    values = np.asarray(values, dtype=np.float64).ravel()
    return values[np.linspace(0, values.size - 1, min(values.size, MOST)).round().astype(int)].tolist()


def columns(table):
    """Return a table's columns as lists: numbers if they can be, and otherwise text."""
    table = pd.DataFrame(table)
    table = table.iloc[np.array(thinned(np.arange(len(table))), dtype=int)]
    return {
        str(name): own.astype(float).tolist() if own.dtype.kind in "biuf" else list(map(str, own))
        for name, own in table.items()
    }


def predictions(fitted, rows, times, **options):
    if not isinstance(fitted, nestla.Model):
        return columns(fitted.predict(rows).to_frame())
    found = fitted.predict(rows, interval=0.9, return_type="pandas", **options)
    return columns(found.to_frame(times) if isinstance(found, nestla.SurvivalPrediction) else found)


def marginals(found):
    return {"mean": thinned(found.mean), "std": thinned(found.std), "upper": thinned(found.quantile(0.95))}


def of_model(fitted, rows, times, terms):
    summary, known = cache(fitted.summary), rows[:KNOWN]
    scalars = ("n_rows", "deviance", "log_likelihood", "reml_score", "edf_total", "iterations")
    asked = {
        "known rows": lambda: predictions(fitted, known, times),
        "new rows": lambda: predictions(fitted, rows[KNOWN:], times),
        "new responses": lambda: predictions(fitted, known[:2], times, observation=True),
        "without a term": lambda: predictions(fitted, known, times, exclude=terms[-1]),
        "residuals": lambda: thinned(fitted.residuals("deviance", data=known)),
        "names": lambda: [
            type(fitted).__name__,
            *(summary()[key] for key in ("formula", "family_name", "model_class")),
        ],
        "totals": lambda: {key: [float(summary()[key])] for key in scalars},
        "coefficients": lambda: columns(summary().coefficients),
        "fixed effects": lambda: columns(summary().fixed_effects),
        "smooth terms": lambda: columns(summary().smooth_terms),
        "hyperparameters": lambda: {name: [value] for name, value in summary().hyperparameters.items()},
        "their marginals": lambda: {name: marginals(own) for name, own in fitted.hyperparameter_marginals().items()},
        "latent marginals": lambda: marginals(fitted.latent_marginals()),
        "notes": lambda: list(summary().notes),
    }
    return asked | {
        f"effect of {term}": partial(lambda term: columns(fitted.term_effects(term)), term) for term in terms
    }


def of_draws(draws, rows):
    return {
        "known rows": lambda: columns(draws.predict(rows[:KNOWN])),
        "names": lambda: [draws.method, draws.model_class, draws.family_kind, repr(draws.config)],
        "coefficients": lambda: columns(draws.summary().coefficients),
        "hyperparameters": lambda: {name: thinned(own) for name, own in draws.hyperparameters.items()},
        "diagnostics": lambda: thinned([draws.rhat, draws.ess, draws.n_divergent, draws.pareto_k]),
    }


def questions(opened, rows, times, terms):
    """Return a function for each question, by name. Not every model can answer each."""
    return (
        of_draws(opened, rows) if isinstance(opened, nestla.PosteriorSamples) else of_model(opened, rows, times, terms)
    )


def ask(question):
    with warnings.catch_warnings(action="ignore", category=nestla.NestlaWarning):
        return question()


def assert_same(found, recorded, where):
    """Text must be equal. Numbers must agree to a millionth of the largest in their column."""
    if isinstance(recorded, dict):
        for key, item in recorded.items():
            assert_same(found[key], item, f"{where}, {key}")
    elif any(isinstance(item, str) for item in recorded) or not recorded:
        assert found == recorded, where
    else:
        size = np.abs(recorded).max(initial=0, where=np.isfinite(recorded))
        assert_allclose(found, recorded, rtol=0, atol=1e-6 * size + 1e-12, err_msg=where)


def opened(name):
    return (nestla.load if RECORDED["files"][name]["kind"] == "model" else nestla.load_posterior)(CORPUS / name)


def assert_answers_as_released(name, loaded):
    entry = RECORDED["files"][name]
    asked = questions(loaded, rows_of(entry["rows"]), entry["times"], entry["terms"])
    for question, recorded in entry["answers"].items():
        assert_same(ask(asked[question]), recorded, f"{name}, {question}")


@cache
def rows_of(name):
    return pd.read_parquet(CORPUS / "rows" / f"{name}.parquet")
