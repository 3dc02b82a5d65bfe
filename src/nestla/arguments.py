"""Checks of the plain arguments that users pass."""

import math
from collections.abc import Collection, Iterable
from importlib import import_module
from numbers import Integral, Real
from os import PathLike
from pathlib import Path
from typing import Any

from nestla.errors import ArgumentTypeError, MissingExtraError, ModelValidationError, listing

DEFAULT_SEED = 42


def check_name(value: object, what: str) -> None:
    if not isinstance(value, str):
        raise ArgumentTypeError(f"{what} must be a string, not {value!r}.")
    if not value:
        raise ModelValidationError(f"{what} must not be empty.")


def check_number(value: object, what: str, low: float = -math.inf, high: float = math.inf) -> float:
    """Return the value as a float, or raise an error unless it is a number strictly between the limits."""
    if isinstance(value, bool) or not isinstance(value, Real):
        raise ArgumentTypeError(f"{what} must be a number, not {value!r}.")
    if not low < float(value) < high:
        limits = [f" above {low:g}"] * (low > -math.inf) + [f" below {high:g}"] * (high < math.inf)
        raise ModelValidationError(f"{what} must be a finite number{' and'.join(limits)}, not {value}.")
    return float(value)


def check_count(value: object, what: str, lowest: int, highest: float = math.inf) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or not lowest <= int(value) <= highest:
        end = "up" if highest == math.inf else f"to {highest}"
        raise ModelValidationError(f"{what} must be a whole number from {lowest} {end}, not {value!r}.")
    return int(value)


def check_flag(value: object, what: str) -> None:
    if type(value).__name__ not in ("bool", "bool_"):  # Python's or NumPy's
        raise ArgumentTypeError(f"{what} must be True or False, not {value!r}.")


def check_choice(value: object, what: str, choices: Collection[str | None]) -> None:
    if not (isinstance(value, str | None) and value in choices):
        raise ModelValidationError(f"{what} must be one of {listing(filter(None, choices))}, not {value!r}.")


def as_names(value: Any, what: str) -> list[Any]:
    """Return a list of names, given one name, several or None."""
    if isinstance(value, str | None):
        return [] if value is None else [value]
    if not isinstance(value, Iterable):
        raise ArgumentTypeError(f"{what} must be a name or a list of names, not {value!r}.")
    return list(value)


def as_path(value: object) -> Path:
    if not isinstance(value, str | PathLike):
        raise ArgumentTypeError(f"A path must be a string or a Path, not a {type(value).__name__}.")
    return Path(value)


def resolve_seed(seed: int | None) -> int:
    return DEFAULT_SEED if seed is None else check_count(seed, "seed", 0)


def optional_module(name: str, extra: str) -> Any:
    try:
        return import_module(name)
    except ImportError as error:
        raise MissingExtraError(
            f"This needs {name.partition('.')[0]}, which nestla's extra [{extra}] installs."
        ) from error
