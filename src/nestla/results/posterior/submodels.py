"""This module samples a joint model, and gives each submodel its own draws."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from nestla.engines.fitting.fit import Fit
from nestla.engines.fitting.joint import fit_submodels
from nestla.engines.fitting.submodels import JointFit, SubmodelFit
from nestla.errors import ArgumentTypeError, InferenceError, UnknownNameError, concerning, suggestion
from nestla.model.joint.structure import prefix_of
from nestla.model.problem import Problem
from nestla.numerics.arrays import Floats
from nestla.results.posterior.samples import PosteriorSamples
from nestla.results.posterior.sampling import SampledRows, draw, labelled
from nestla.results.prediction.given_rows import GivenRows
from nestla.storage.archive import PathLike

_RUN = ("method", "config", "rhat", "ess", "n_divergent", "pareto_k", "_statistics", "_stream_seed")


@dataclass(frozen=True, eq=False, repr=False)
class JointSamples(PosteriorSamples):
    """These are the draws of a joint model, under names such as `death:age`.

    Index it with a submodel's name for that one's `PosteriorSamples`, which can predict. Their draws are matched.
    """

    _whole: Any = None  # the draws of the coefficients as they were sampled, in which a shared term comes once
    _submodels: Mapping[str, PosteriorSamples] = field(default_factory=dict)

    @classmethod
    def _of_whole(cls, whole: PosteriorSamples) -> "JointSamples":
        parts = {name: _own_draws(whole, fit) for name, fit in whole._model().joint.submodels.items()}
        run = {item.name: getattr(whole, item.name) for item in fields(whole)}
        run["samples"] = np.hstack([own.samples for own in parts.values()])
        run["coefficient_names"] = tuple(
            prefix_of(key) + name for key in parts for name in parts[key].coefficient_names
        )
        return cls(**run, _whole=whole, _submodels=parts)

    def __getitem__(self, key: Any) -> Any:
        return self._submodels[key] if isinstance(key, str) and key in self._submodels else super().__getitem__(key)

    @cached_property
    def hyperparameters(self) -> Mapping[str, Floats]:
        """Return the draws of each hyperparameter that was drawn, under the joint model's names."""
        return self._whole.hyperparameters

    def _model(self) -> Fit:
        raise InferenceError(
            f"These are the draws of several responses. Ask those of one, as draws['{next(iter(self._submodels))}']."
        )

    def save(self, path: PathLike) -> Path:
        """Write an `.npz` file that `nestla.load_posterior` opens, and return its path."""
        return self._whole.save(path)


def given_rows(joint: JointFit, data: Any) -> dict[str, GivenRows]:
    """Return the usable rows of the tables that a user gives for some submodels, by name."""
    if not isinstance(data, Mapping | None):
        raise ArgumentTypeError(
            f"data must give a table for each submodel, as in {{'{next(iter(joint.shares))}': table}}."
        )
    found = {}
    for name, table in (data or {}).items():
        if name not in joint.submodels:
            raise UnknownNameError(f"data names '{name}', which is no submodel. {suggestion(name, joint.submodels)}")
        with concerning(name):
            found[name] = GivenRows.read(joint.submodels[name], table)
    return found


def sample_joint(joint: JointFit, data: Any, *options: Any, **settings: Any) -> JointSamples:
    """Return draws given the tables in `data`, and the fitted rows of any other submodels. Options are `draw`'s."""
    tables = joint.rows_with({name: given.table for name, given in given_rows(joint, data).items()}, "sampling")

    def refit(threads: int | None) -> Fit:
        descriptions = {name: own.description for name, own in joint.structure.submodels.items()}
        return fit_submodels(descriptions, tables, joint.structure.description.priors, threads, "gaussian").whole

    def problem_of(whole: Fit) -> Problem:
        return whole.joint.problem_on(tables)

    rows = SampledRows(next(iter(tables.values())), sum(map(len, tables.values())), refit, problem_of)
    return JointSamples._of_whole(draw(joint.whole, rows, *options, **settings))


def _own_draws(whole: PosteriorSamples, fit: SubmodelFit) -> PosteriorSamples:
    _, x, thetas = whole._posterior()
    scales = fit.embedding.scales(fit.whole.theta if thetas is None else thetas.T)
    own = fit.embedding.local(x - fit.whole.structure.center[:, None], scales)
    thetas = None if thetas is None else thetas[:, fit.embedding.parameters]
    run = {name: getattr(whole, name) for name in _RUN}
    return PosteriorSamples.of(fit, *labelled(fit, np.transpose, own.T, thetas), _thetas=thetas, **run)
