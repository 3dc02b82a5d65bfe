"""The null sweep adds covariates with no effect to every predictor of the random models, and reads their p-values."""

import numpy as np
import pandas as pd
import random_families
import random_survival
from calibration_study import LEVEL, Outcome, generator
from class_data import CLASSES
from random_data import FAMILIES, PLANAR_FIELD, TERMS, Case, Study, each, main_predictor, of_class, of_family

import nestla

OUTPUT = "test of null covariates"
LEAST_P_VALUE = 1e-6  # A true null falls below this once in about seventy whole sweeps.
MODELS_PER_SIMULATION = 0.25  # A model gives three or four p-values. More models are more precise, and slower.
ROWS = (50, 500)  # Larger tables take longer, and their tests are easier to get right.
ROWS_PER_COVARIATE = 50  # Fewer rows for each null covariate give more p-values, but crowd a small model.
MOST_COVARIATES = 5  # in one predictor, for the same reason

# One model with a planar field can take as long as a hundred others.
_TERMS = [term for term in TERMS if term is not PLANAR_FIELD]
# The first two are among the families. A binomial's scale needs more rows than most of these tables have.
_CLASSES = [name for name in CLASSES if name not in ("standard", "gaussian location-scale", "binomial location-scale")]
SWEEPS = {f"null-sweep/{name}": each(of_family, name) for name in FAMILIES} | {
    "null-sweep/survival": each(of_class, *(name for name in _CLASSES if CLASSES[name].is_survival)),
    "null-sweep/other-classes": each(of_class, *(name for name in _CLASSES if not CLASSES[name].is_survival)),
}
SWEEPS |= {f"null-sweep/families/{name}": responses for name, responses in random_families.RESPONSES.items()}
SWEEPS |= {f"null-sweep/survival/{name}": responses for name, responses in random_survival.RESPONSES.items()}


class WellSpecifiedStudy(Study):
    """A random model whose formula can express its truth.

    The random models are often wrong on purpose, with a straight line for a curve. In a family with no free dispersion
    such lack of fit makes any correct test reject too often.
    """

    largest_count = 100.0  # Much larger counts would show the small differences between two bases or meshes.

    def true_predictor(self, terms: str, effect: np.ndarray) -> np.ndarray:
        """Return the fitted values of the terms, in a Gaussian fit to the effect with a little noise."""
        table = self.columns | {"effect": self.rng.normal(effect, 0.2)}
        model = nestla.fit(table, f"effect ~ {terms}", family="gaussian", graphs=self.options.get("graphs"), threads=1)
        return np.asarray(model.predict(table)["eta"])


def null_case(name: str, seed: int) -> Case:
    rng = generator(name, seed)
    study = WellSpecifiedStudy(rng, int(ROWS[0] * (ROWS[1] / ROWS[0]) ** rng.random()))
    right, eta = main_predictor(study, _TERMS)
    left = study.choose(*SWEEPS[name])(study, eta)
    if study.options.get("link") in ("probit", "cloglog"):
        del study.options["link"]  # the response was drawn with the logit
    count = min(study.rows // ROWS_PER_COVARIATE, MOST_COVARIATES)
    nulls = "".join(f" + {study.add('null', rng.normal(size=study.rows))}" for _ in range(count))
    for keyword in {"noise_formula", "zero_formula", "logslope_formula"} & study.options.keys():
        study.options[keyword] += nulls
    return Case(pd.DataFrame(study.columns), f"{left} ~ {right}{study.further_terms}{nulls}", study.options)


def run_null_case(name: str, seed: int) -> Outcome:
    """Return which of one model's null p-values reject. A failed fit is a rejection, as is a NaN with no reason."""
    try:
        table, formula, options = null_case(name, seed)
        records = nestla.fit(table, formula, threads=1, **options).summary().fixed_effects
    except Exception as error:
        return Outcome({OUTPUT: [1.0]}, [f"seed {seed}, fit: {error!r}"])
    p_values = [record["p_value"] for record in records if "null" in record["name"] and not record["status"]]
    return Outcome({OUTPUT: [float(not p >= 1 - LEVEL) for p in p_values]}, [], float(np.nanmin([1.0, *p_values])))
