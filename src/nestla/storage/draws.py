"""The saved form of posterior draws."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from nestla.engines.fitting.fit import Fit
from nestla.engines.mcmc.config import SamplingConfig
from nestla.numerics.arrays import Floats, require, require_shape
from nestla.storage.joint import ANY_MODEL
from nestla.storage.model import SavedModel, by_name, in_order
from nestla.storage.schema import (
    COUNT,
    EXTENDED,
    MATRIX,
    POSITIVE,
    TEXT,
    VECTOR,
    Array,
    Fields,
    Named,
    Record,
    choice,
    whole,
)
from nestla.storage.values import NAMES


class SavedDraws(NamedTuple):
    """The fields of `PosteriorSamples`, in their order."""

    samples: Floats
    coefficient_names: tuple[str, ...]
    method: str
    model_class: str
    family_kind: str
    config: SamplingConfig
    rhat: float
    ess: float
    n_divergent: int
    pareto_k: float | None
    statistics: Mapping[str, Any]
    hidden: Floats | None
    fit: Fit | None
    thetas: Floats | None
    stream_seed: int | None


def _read_draws(f: Fields) -> SavedDraws:
    values, settings, fit, thetas = f["coefficients"], f["settings"], f["model"] and f["model"].fit, None
    require_shape(values, settings.n_chains * settings.n_samples, len(f["coefficient_names"]))
    for statistic in f["statistics"].values():
        require_shape(statistic, settings.n_chains, settings.n_samples)
    if fit:
        require_shape(values, len(values), fit.label_count)
        require_shape(f["latent_coefficients"], len(values), fit.structure.hidden.size)
    if f["hyperparameters"] is not None:
        require(fit, "draws of hyperparameters need their model")
        thetas = in_order(fit.structure, f["hyperparameters"], len(values)).T
    return SavedDraws(
        samples=values,
        coefficient_names=f["coefficient_names"],
        method=f["method"],
        model_class=f["model_class"],
        family_kind=f["link"],
        config=settings,
        rhat=f["rhat"],
        ess=f["effective_sample_size"],
        n_divergent=f["divergences"],
        pareto_k=f["pareto_k"],
        statistics=f["statistics"],
        hidden=f["latent_coefficients"],
        fit=fit,
        thetas=thetas,
        stream_seed=f["stream_seed"],
    )


_SETTINGS = Record(
    "sampler_settings",
    SamplingConfig,
    lambda f: SamplingConfig(f["draws_per_chain"], f["warmup"], f["chains"], f["target_acceptance"], f["seed"]),
    draws_per_chain=whole(1)(lambda config: config.n_samples),
    warmup=COUNT(lambda config: config.n_warmup),
    chains=whole(1)(lambda config: config.n_chains),
    target_acceptance=POSITIVE(lambda config: config.target_accept),
    seed=COUNT(lambda config: config.seed),
)
# A draw of a bounded coefficient can overflow, as can the energy of a divergent step.
_DRAWN = Array("extended matrix", "f", 2, lambda _: True)
DRAWS = Record(
    "draws",
    SavedDraws,
    _read_draws,
    "Each array has a row for each draw, but `statistics` have one for each chain. `latent_coefficients` are those of "
    "the terms whose reported ones differ from them. `stream_seed`, or else the settings' seed, draws the "
    "effects of new levels.",
    coefficients=_DRAWN(lambda draws: draws.samples),
    coefficient_names=NAMES(lambda draws: draws.coefficient_names),
    latent_coefficients=(MATRIX | None)(lambda draws: draws.hidden),
    hyperparameters=(Named(VECTOR) | None)(lambda d: None if d.thetas is None else by_name(d.fit, d.thetas.T)),
    method=choice("nuts", "laplace", "prior")(lambda draws: draws.method),
    model_class=TEXT(lambda draws: draws.model_class),
    link=TEXT(lambda draws: draws.family_kind),
    settings=_SETTINGS(lambda draws: draws.config),
    stream_seed=(COUNT | None)(lambda draws: draws.stream_seed, default=None),
    rhat=EXTENDED(lambda draws: draws.rhat),
    effective_sample_size=EXTENDED(lambda draws: draws.ess),
    divergences=COUNT(lambda draws: draws.n_divergent),
    pareto_k=(EXTENDED | None)(lambda draws: draws.pareto_k),
    statistics=Named(Array("extended matrix of any type", "bif", 2, lambda _: True))(lambda draws: draws.statistics),
    model=(ANY_MODEL | None)(lambda draws: draws.fit and SavedModel(draws.fit)),
)
