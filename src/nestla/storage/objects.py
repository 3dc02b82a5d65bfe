"""Our own objects as JSON, with their arrays set aside.

An object is stored as its class's name and its attributes, but not its module. So a class can move freely, while
renaming it or an attribute changes the format. Restoring one calls no constructor, and knows only a closed list of
classes.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import tzinfo
from enum import Enum
from functools import cache, cached_property
from importlib import import_module
from inspect import getmembers, isclass
from numbers import Real
from pkgutil import walk_packages
from typing import Any

import numpy as np
import pandas as pd
import pyarrow
from scipy import sparse

from nestla.engines.fitting.fit import Record
from nestla.engines.fitting.integrated import HyperMixture
from nestla.engines.fitting.separation import Separation
from nestla.engines.laplace.correction import ThetaCorrection
from nestla.engines.laplace.likelihood import QuadraticApproximation
from nestla.engines.mcmc.config import SamplingConfig
from nestla.errors import ConfigurationError, ModelValidationError
from nestla.formula.tree import Node
from nestla.model.aliasing import Aliasing
from nestla.model.constraints import Equation
from nestla.model.description import Description, LinearPredictor
from nestla.model.layout import Placed
from nestla.model.problem import Totals
from nestla.model.response import Response
from nestla.model.structure import Structure
from nestla.numerics.calculus.splines import MonotoneSpline
from nestla.numerics.design.bounds import Bounds
from nestla.numerics.design.columns import Columns
from nestla.numerics.linalg.arrow import ArrowPattern
from nestla.numerics.linalg.solver import Constraints
from nestla.numerics.runtime.memory import require_memory
from nestla.priors import GaussianPrior, PCBYM2Phi, PCPrecision, Prior

MOST_OBJECTS = 5_000_000

_PACKAGES = ("families", "parameters", "terms")
_OTHERS = (
    Aliasing, ArrowPattern, Columns, Constraints, Description, Equation, QuadraticApproximation, GaussianPrior,
    LinearPredictor,
    HyperMixture, Node, PCBYM2Phi, PCPrecision, Placed, Record, Response, SamplingConfig, Separation, Structure, Totals,
    Bounds, ThetaCorrection, MonotoneSpline,
)  # fmt: skip
# The names that format 1 has for classes and attributes
_STORED_NAMES = {
    "AuxiliaryParameter": "Dispersion", "ThetaCorrection": "Leeway", "QuadraticApproximation": "Expansion",
    "correction": "leeway", "needs_correction": "is_carried", "is_corrected": "is_widened", "auxiliary": "dispersion",
    "log_marginal_likelihood": "log_evidence", "quadratics": "expansions", "undersmoothed": "rough",
}  # fmt: skip
_LIVE_NAMES = {stored: live for live, stored in _STORED_NAMES.items()}
_OWN_NAMES = {
    "Response": {"rough": "initial"},
    "PrecisionValue": {"slopes": "derivatives", "log_det_slopes": "log_det_gradient"},
}
_COLLECTIONS: dict[str, Any] = {"tuple": tuple, "frozenset": frozenset, "set": set}


@dataclass(frozen=True)
class UnsavedPrior:
    """Stands for a prior of the user's own class, which is code and so cannot be saved."""

    description: str

    def __repr__(self) -> str:
        return self.description

    def logpdf(self, value: float) -> float:
        raise ModelValidationError(f"The prior {self.description} was not saved with the model. Fit it again.")


@cache
def saved_classes() -> dict[str, type]:
    """By name: the public classes of the packages that hold a model's parts, and the `_OTHERS`."""
    kinds = {*_OTHERS, UnsavedPrior}
    for package in (import_module(f"nestla.{name}") for name in _PACKAGES):
        for found in walk_packages(package.__path__, f"{package.__name__}."):
            members = (kind for _, kind in getmembers(import_module(found.name), isclass))
            kinds |= {kind for kind in members if kind.__module__ == found.name and not kind.__name__.startswith("_")}
    classes = {kind.__name__: kind for kind in kinds}
    assert len(classes) == len(kinds), "two saved classes share a name"
    return classes


class Encoder:
    """Anything but a list, string, boolean or finite number becomes a one-key mapping from its kind."""

    def __init__(self) -> None:
        self.arrays: dict[str, Any] = {}
        self._seen: dict[int, tuple[int, object]] = {}

    def encode(self, value: Any) -> Any:
        if isinstance(value, np.generic):
            return (
                {"scalar": self._set_aside(np.asarray(value))}
                if value.dtype.kind in "Mm"
                else self.encode(value.item())
            )
        if saved_classes().get(type(value).__name__) is type(value):
            return self._encode_object(value)
        if value is None or isinstance(value, str | int) or (isinstance(value, float) and math.isfinite(value)):
            return value
        if isinstance(value, list):
            return [self.encode(item) for item in value]
        if type(value).__name__ in _COLLECTIONS:
            return {type(value).__name__: self.encode(list(value))}
        return self._encode_foreign(value)

    def _encode_object(self, value: Any) -> Any:
        if isinstance(value, Enum):
            return {"member": [type(value).__name__, value.name]}
        if id(value) in self._seen:
            return {"same": self._seen[id(value)][0]}
        kind, state = type(value), value._asdict() if hasattr(value, "_asdict") else value.__getstate__() or {}
        if isinstance(state, dict):
            names = _STORED_NAMES | {live: stored for stored, live in _OWN_NAMES.get(kind.__name__, {}).items()}
            state = {
                names.get(key, key): item
                for key, item in state.items()
                if not isinstance(getattr(kind, key, None), cached_property)
            }
        encoded = {"object": [_STORED_NAMES.get(kind.__name__, kind.__name__), self.encode(state)]}
        self._seen[id(value)] = len(self._seen), value
        return encoded

    def _encode_foreign(self, value: Any) -> Any:
        match value:
            case float():
                return {"float": str(value)}
            case Real():
                return self.encode(float(value))
            case np.ndarray():
                return {"array": self._set_aside(value)}
            case Mapping():
                return {"dict": self.encode([[key, item] for key, item in value.items()])}
            case slice():
                return {"slice": self.encode([value.start, value.stop])}
            case pd.Index():  # levels of any other type are matched by their text from now on
                plain = value.to_numpy()
                return {"index": self.encode(plain if plain.dtype.kind in "biufMm" else list(map(str, value)))}
            case sparse.sparray():
                matrix = value.tocoo()
                return {"sparse": self.encode([matrix.data, matrix.row, matrix.col, *matrix.shape])}
            case tzinfo():  # each library prints its zones in a way of its own, and Arrow knows them all
                return pyarrow.timestamp("us", value).tz
            case _ if pd.api.types.is_scalar(value):  # a level, such as an interval from `pd.cut`
                return str(value)
            case Prior():
                return self.encode(UnsavedPrior(repr(value)))
        raise ModelValidationError(
            f"A model with a {type(value).__name__} of your own holds code, so only pickle can save it."
        )

    def _set_aside(self, array: Any) -> str:
        self.arrays[name := f"a{len(self.arrays)}"] = array
        return name


class Decoder:
    def __init__(self, arrays: Mapping[str, Any]) -> None:
        self._arrays = arrays
        self._seen: list[tuple[object, int]] = []
        self._count = 0  # of objects, with each reference written out

    def decode(self, value: Any) -> Any:
        if isinstance(value, list):
            return [self.decode(item) for item in value]
        if not isinstance(value, dict):
            return value
        [(kind, content)] = value.items()
        if kind in ("array", "scalar"):
            return self._arrays[content][()]
        before, content = self._count, self.decode(content)
        match kind:
            case "object":
                self._count += 1
                self._seen.append(
                    (
                        _restored(saved_classes()[_LIVE_NAMES.get(content[0], content[0])], content[1]),
                        self._count - before,
                    )
                )
                return self._seen[-1][0]
            case "same":
                shared, count = self._seen[content]
                self._count += count
                if self._count > MOST_OBJECTS:
                    raise ConfigurationError(f"A saved file may stand for {MOST_OBJECTS:,} objects; this has more.")
                return shared
            case "member":
                return saved_classes()[content[0]].__members__[content[1]]  # type: ignore[attr-defined]
            case "slice":
                return slice(*content)
            case "sparse":
                require_memory(content[3], "A matrix in this file")
                return sparse.coo_array((content[0], content[1:3]), shape=tuple(content[3:])).tocsr()
        return {**_COLLECTIONS, "dict": dict, "float": float, "index": pd.Index}[kind](content)


def _restored(kind: Any, state: Any) -> object:
    if isinstance(state, dict):
        names = _LIVE_NAMES | _OWN_NAMES.get(kind.__name__, {})
        state = {names.get(key, key): value for key, value in state.items()}
    if issubclass(kind, tuple):
        return kind(**state)
    restored = object.__new__(kind)
    if hasattr(kind, "__setstate__"):
        restored.__setstate__(state)
    else:
        vars(restored).update(state)
    return restored
