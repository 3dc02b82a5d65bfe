"""What the engines may ask about the responses of a joint model, all taken together."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NoReturn

import numpy as np

from nestla.errors import UnsupportedEngineError
from nestla.families.base import AuxiliaryParameter, Family
from nestla.model.response import Response
from nestla.numerics.arrays import Floats
from nestla.parameters.parameter import Parameter


@dataclass(frozen=True)
class JointFamily(Family):
    """The families of all the submodels. Only each one's own has a density."""

    families: tuple[Family, ...]
    counts: tuple[int, ...]  # of each one's hyperparameters
    has_free_multiplier: bool
    link: str = field(default="joint", kw_only=True)

    key = model_class = "joint"
    links = ("joint",)
    dependence_label = "several responses"

    def log_density(self, *arguments: Any) -> NoReturn:
        raise UnsupportedEngineError("A joint model has no one response. Ask one of its submodels, as joint[name].")

    draw = cdf = log_density

    def reported_thetas(self, thetas: Floats) -> Floats:
        *parts, multipliers = np.split(thetas, np.cumsum(self.counts), axis=1)
        reported = (family.reported_thetas(own) for family, own in zip(self.families, parts, strict=True))
        return np.hstack([*reported, multipliers])

    @property
    def title(self) -> str:
        return " and ".join(dict.fromkeys(family.title for family in self.families))

    @property
    def is_concave(self) -> bool:  # type: ignore[override]
        return all(family.is_concave for family in self.families)

    @property
    def is_least_squares(self) -> bool:
        """Return whether standard errors may be conditional on θ. They must allow for a multiplier, as for a slope."""
        return all(family.is_least_squares for family in self.families) and not self.has_free_multiplier


class JointResponse(Response):
    """The submodels' predictors are numbered in turn. θ starts with their auxiliary parameters and the multipliers."""

    def __init__(self, responses: Mapping[str, Response], multipliers: Sequence[Parameter]) -> None:
        """Take each submodel's response, under the prefix of its names."""
        self._responses = each = list(responses.values())
        families, counts = zip(*((own.family, len(own.parameters)) for own in each), strict=True)
        self.family = JointFamily(families, counts, any(own.is_free for own in multipliers))
        self.predictors, self.is_quadratic = sum(own.predictors for own in each), all(own.is_quadratic for own in each)
        self.known, predicted, estimated, parameters = [], list[AuxiliaryParameter](), [], []
        for prefix, own in responses.items():
            self.known += [len(predicted) + k for k in own.known]
            predicted += [AuxiliaryParameter(f"{prefix}mean", None, keyword=None), *_prefixed(prefix, own.predicted)]
            estimated += _prefixed(prefix, own.estimated)
            parameters += [replace(parameter, name=prefix + parameter.name) for parameter in own.parameters]
        estimated += [
            AuxiliaryParameter(own.name, own.scale, keyword=None, is_always_drawn=True) for own in multipliers
        ]
        self.predicted, self.estimated = tuple(predicted[1:]), tuple(estimated)
        self.parameters = (*parameters, *multipliers)

    @property
    def may_have_several_modes(self) -> bool:
        return any(own.may_have_several_modes for own in self._responses)

    @property
    def default_sampler(self) -> str:
        return "nuts" if all(own.default_sampler == "nuts" for own in self._responses) else "laplace"


def _prefixed(prefix: str, auxiliaries: Sequence[AuxiliaryParameter]) -> list[AuxiliaryParameter]:
    return [auxiliary._replace(name=prefix + auxiliary.name) for auxiliary in auxiliaries]
