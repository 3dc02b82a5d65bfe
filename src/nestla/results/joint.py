"""This module defines the fitted model of several responses."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from types import MappingProxyType
from typing import Any

import pandas as pd

from nestla.engines.fitting.submodels import JointFit
from nestla.errors import UnknownNameError, suggestion
from nestla.model.problem import Problem
from nestla.numerics.marginals.base import LatentMarginals
from nestla.numerics.runtime.trace import Event
from nestla.results.likelihood.maximum import keep_maximum
from nestla.results.likelihood.methods import LikelihoodMethods
from nestla.results.model import Model
from nestla.results.posterior.submodels import JointSamples, given_rows, sample_joint
from nestla.results.summaries.joint import summarise_joint
from nestla.results.summaries.summary import Summary
from nestla.storage.archive import PathLike, write_archive
from nestla.storage.joint import SavedJoint


class JointModel(LikelihoodMethods, Mapping[str, Model]):
    """This is a model that `nestla.fit_joint` has fitted. `joint[name]` is a `Model` of one of its responses."""

    def __init__(self, fit: JointFit, models: Mapping[str, Model]) -> None:
        self._joint, self._fit, self._models = fit, fit.whole, dict(models)

    def __repr__(self) -> str:
        return f"JointModel({', '.join(f'{name}={model.formula!r}' for name, model in self.items())})"

    def __getitem__(self, name: str) -> Model:
        if name not in self._models:
            raise UnknownNameError(f"The joint model has no submodel '{name}'. {suggestion(name, self)}")
        return self._models[name]

    def __getattr__(self, name: str) -> Any:
        hint = " Ask one of its submodels, as in joint[name]." * (hasattr(Model, name) and not name.startswith("_"))
        raise AttributeError(f"A joint model has no '{name}'.{hint}")

    def __iter__(self) -> Iterator[str]:
        return iter(self._models)

    def __len__(self) -> int:
        return len(self._models)

    @property
    def hyperparameters(self) -> dict[str, float]:
        """Return those of all the submodels, as in `death:alpha`, and the correlations between submodels."""
        return dict(self._fit.hyperparameters)

    def hyperparameter_marginals(self) -> Mapping[str, LatentMarginals]:
        """Return a one-element marginal of each hyperparameter, on its own scale. It is empty without integration."""
        return MappingProxyType(self._fit.hyperparameter_marginals())

    @property
    def log_marginal_likelihood(self) -> float:
        """Return that of all the responses together."""
        return self._fit.log_marginal_likelihood

    @property
    def trace(self) -> pd.DataFrame:
        """Return what the fit did, as `Model.trace` does. It begins with the fit of each submodel alone."""
        return pd.DataFrame(self._fit.trace, columns=Event._fields)

    def summary(self) -> Summary:
        """Return the tables of every submodel, with the multiplier of each copy and its interval."""
        return summarise_joint(self._fit, {name: model.summary() for name, model in self.items()})

    def sample(
        self,
        data: Mapping[str, Any] | None = None,
        *,
        samples: int | None = None,
        warmup: int | None = None,
        chains: int | None = None,
        target_accept: float | None = None,
        seed: int | None = None,
        method: str = "auto",
        hyperparameters: str | None = None,
        threads: int | None = None,
        prior_only: bool = False,
    ) -> JointSamples:
        """Draw from the posterior of all the submodels. The options are those of `Model.sample`.

        `data` gives a table by the name of any submodel, and the others keep their fitted rows. A loaded model needs
        them all. A copy's multiplier is always drawn, unless it was fixed.
        """
        settings = {
            "samples": samples,
            "warmup": warmup,
            "chains": chains,
            "target_accept": target_accept,
            "seed": seed,
        }
        return sample_joint(self._joint, data, method, hyperparameters, threads, prior_only, **settings)

    def _problem(self, data: Any, purpose: str) -> Problem:
        given = given_rows(self._joint, data)
        tables = {name: self[name]._training_rows(data[name], purpose).table for name in given}
        return self._joint.problem_on(self._joint.rows_with(tables, purpose))

    def save(self, path: PathLike) -> Path:
        """Write an `.npz` file that `nestla.load` opens, and return its path. It holds none of the rows."""
        for model in self.values():
            model._keep_row_statistics()
        keep_maximum(self._fit)
        return write_archive(path, "model", SavedJoint(self._fit, {name: own._saved for name, own in self.items()}))

    @classmethod
    def _of(cls, saved: SavedJoint) -> "JointModel":
        return cls(saved.fit.joint, {name: Model._of(own) for name, own in saved.models.items()})
