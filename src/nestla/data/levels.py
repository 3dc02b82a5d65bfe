"""This module finds values among the levels of a factor, however each side is stored.

A value that equals a level finds it. Any other finds the level that it would equal if storage had not changed one of
the two: 7 finds "007", and a single-precision 0.1 finds 0.1. If that could be several levels, it is an error.
"""

import weakref
from collections.abc import Callable, Hashable, Iterator
from functools import partial
from itertools import chain, islice
from typing import Any, TypeVar

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from pandas.api import types

from nestla.data.dtypes import EXACT_INTEGERS, plain
from nestla.data.quantities import read_numbers, read_quantities
from nestla.errors import DataContractError, listing
from nestla.numerics.arrays import Floats, Ints, Mask
from nestla.numerics.runtime.threads import one_at_a_time

# A reading maps each level to a key. Levels that it cannot read get a missing key, which matches nothing.
Reading = Callable[[pd.Index], pd.Index]
Result = TypeVar("Result")

_WHOLE_NUMERAL = r"^\s*(?:\+|(-))?0*(\d+)(?:\.0*)?\s*$"
_TRUTHS = {"true": 1.0, "false": 0.0}
_SEVERAL = -2
_RESULTS: dict[int, dict[Hashable, Any]] = {}


def looked_up(values: pd.Index, known: pd.Index) -> Ints:
    """Return each value's position in `known`, or -1.

    The lock is needed because pandas fills its hash table on first use, and another thread could read half of it.
    """
    with one_at_a_time():
        return known.get_indexer(values)


def find_levels(name: str, values: pd.Index, known: pd.Index) -> Ints:
    """Return the position in `known` of each value of the column `name`, or -1 for a new level, shape (n,)."""
    places = _places(values, known)
    if places.min(initial=0) == _SEVERAL:
        raise _ambiguity(name, values[places.argmin()], known)
    return places


def find_coded_levels(name: str, codes: Ints, levels: pd.Index, known: pd.Index) -> Ints:
    """Return `find_levels` of `levels[codes]`. The chunks of a table share its levels, so these are matched once."""
    latest = remembered(levels, _empty_slot)
    owner, places = latest[0]
    if owner() is not known:
        places = _places(levels, known)
        latest[0] = weakref.ref(known), places
    if (places := places[codes]).min(initial=0) == _SEVERAL:
        raise _ambiguity(name, levels[codes[places.argmin()]], known)
    return places


def _empty_slot(_: pd.Index) -> list[Any]:
    return [(lambda: None, None)]


def _ambiguity(name: str, value: object, known: pd.Index) -> DataContractError:
    """Return the error for a value that matches several levels. Each half that holds one is searched in turn."""

    def alike(levels: pd.Index) -> Iterator[object]:
        if (place := _places(pd.Index([value]), levels)[0]) >= 0:
            yield levels[place]
        elif place == _SEVERAL:
            yield from chain(alike(levels[: len(levels) // 2]), alike(levels[len(levels) // 2 :]))

    return DataContractError(
        f"In '{name}', {value} could be more than one level, such as {listing(islice(alike(known), 2))}. "
        "Store the column as it was in the fit: codes as text, and long identifiers as text or integers."
    )


def _places(values: pd.Index, known: pd.Index) -> Ints:
    is_comparable = _sort(values) == _sort(known) or (_are_exact_as_floats(values) and _are_exact_as_floats(known))
    places = looked_up(values, known) if is_comparable else np.full(len(values), -1)
    unmatched = np.flatnonzero(places < 0)
    if unmatched.size and len(known) and not _sort(values) == _sort(known) == "integer":
        codes, distinct = values[unmatched].factorize()
        places[unmatched] = np.append(_find_restored(distinct, known), -1)[codes]
    return places


def _sort(levels: pd.Index) -> str:
    """Return a name that two indexes share only if pandas compares their values exactly."""
    if types.is_string_dtype(levels.dtype):
        return "text"
    return {"i": "integer", "f": "float"}.get(levels.dtype.kind, str(levels.dtype))


def _are_exact_as_floats(levels: pd.Index) -> bool:
    return levels.dtype.kind in "iuf" and np.abs(levels.to_numpy(np.float64)).max(initial=0) < EXACT_INTEGERS


def _find_restored(values: pd.Index, known: pd.Index) -> Ints:
    """Try each reading that suits the two sides, the most exact first, on the values that are still unmatched."""
    places, sides = np.full(len(values), -1), (_plain(values), _plain(known[:1]))
    kinds = {"text" if _sort(side) == "text" else side.dtype.kind for side in sides}
    time = _instants if all(getattr(_times(side[:1]), "tz", None) for side in sides) else _clock_times
    pairs: list[tuple[Reading, Reading]]
    if kinds & {"M", "m"}:
        pairs = [(time, time)]
    elif kinds == {"text"}:
        pairs = [(_plain, _plain), (_whole_numbers, _whole_numbers), (time, time)]
    else:
        pairs = [(_whole_numbers, _whole_numbers), (_fractions, _fractions)]
        if "f" in kinds:
            pairs += [(_long_floats, _doubles), (_doubles, _long_floats), (_widened, _singles), (_singles, _widened)]
    for ours, theirs in pairs:
        open_places = np.flatnonzero(places == -1)
        keys = ours(sides[0][open_places]) if open_places.size else pd.Index([])
        if keys.notna().any():
            known_keys, known_places = remembered(known, _lookup, theirs)
            places[open_places] = np.append(known_places, -1)[looked_up(keys, known_keys)]
    return places


def remembered(levels: pd.Index, function: Callable[..., Result], *arguments: Hashable) -> Result:
    """Return `function(levels, *arguments)`, computed once while the levels live, since every chunk asks again."""
    with one_at_a_time():
        if id(levels) not in _RESULTS:
            _RESULTS[id(levels)] = {}
            weakref.finalize(levels, _RESULTS.pop, id(levels))
        results = _RESULTS[id(levels)]
    if (function, arguments) not in results:
        results[function, arguments] = function(levels, *arguments)
    return results[function, arguments]


def _lookup(known: pd.Index, reading: Reading) -> tuple[pd.Index, Ints]:
    """Return the distinct keys that a reading gives the levels, and each key's level."""
    keys = reading(_plain(known))
    places = np.where(keys.duplicated(keep=False), _SEVERAL, np.arange(len(keys)))
    is_kept = keys.notna() & ~keys.duplicated()
    return keys[is_kept], places[is_kept]


def _plain(levels: pd.Index) -> pd.Index:
    """Return levels as numbers, times or text. A categorical's can be of any type, such as decimals or intervals."""
    levels = pd.Index(plain("levels", pd.Series(levels))[0])
    return levels if levels.dtype.kind in "biufMm" else levels.astype(str)


def _floats(levels: pd.Index) -> Floats:
    if _sort(levels) != "text":
        return levels.to_numpy(np.float64)
    numbers = read_numbers(levels)
    return np.where(np.isnan(numbers), levels.str.lower().map(_TRUTHS).to_numpy(np.float64), numbers)


def _whole_numbers(levels: pd.Index) -> pd.Index:
    """Return the digits of whole numbers of any length, without leading zeros or a decimal point."""
    if levels.dtype.kind in "bf":
        numbers = _floats(levels)
        is_exact = (numbers == np.rint(numbers)) & (np.abs(numbers) < EXACT_INTEGERS)
        digits = pa.array(np.where(is_exact, numbers, 0).astype(np.int64), mask=~is_exact).cast(pa.string())
    elif levels.dtype.kind in "iu":
        digits = pa.array(levels).cast(pa.string())
    else:
        texts = pa.array(levels)
        numerals = pc.if_else(pc.match_substring_regex(texts, _WHOLE_NUMERAL), texts, None)
        digits = pc.replace_substring_regex(numerals, _WHOLE_NUMERAL, r"\1\2")
    return pd.Index(digits.to_pandas())


def _fractions(levels: pd.Index) -> pd.Index:
    """Return numbers to 15 digits, as other programs print them, but leave out longer integers, which would merge."""
    numbers = np.array(_floats(levels))
    is_fraction = numbers != np.rint(numbers)
    numbers[is_fraction] = [float(f"{number:.15g}") for number in numbers[is_fraction].tolist()]
    return _where(np.abs(numbers) < 1e15, numbers)


def _doubles(levels: pd.Index) -> pd.Index:
    if _sort(levels) == "text":  # pandas reads long numerals quickly but not to the last bit.
        return pd.Index([x if np.isnan(x) else float(own) for x, own in zip(read_numbers(levels), levels, strict=True)])
    return pd.Index(_floats(levels))


def _long_floats(levels: pd.Index) -> pd.Index:
    """Return the floats that may be long integers after rounding."""
    numbers = _floats(levels)
    return _where((np.abs(numbers) >= 1e15) & (levels.dtype.kind == "f"), numbers)


def _singles(levels: pd.Index) -> pd.Index:
    with np.errstate(over="ignore"):
        return pd.Index(_floats(levels).astype(np.float32).astype(np.float64))


def _widened(levels: pd.Index) -> pd.Index:
    """Return the fractions that were once single precision, as 0.10000000149 was and 0.5 need not have been."""
    numbers, singles = _floats(levels), _singles(levels).to_numpy()
    is_widened = (numbers == singles) & (numbers != np.rint(numbers))
    is_widened[is_widened] = singles[is_widened].astype(np.float32).astype(str).astype(float) != numbers[is_widened]
    return _where(is_widened, numbers)


def _where(is_kept: Mask, numbers: Floats) -> pd.Index:
    return pd.Index(np.where(is_kept, numbers, np.nan))


def _times(levels: pd.Index) -> pd.Index | None:
    times = read_quantities(levels) if _sort(levels) == "text" else levels
    return times if times is not None and times.dtype.kind in "Mm" else None


def _time_keys(zone: str | None, levels: pd.Index) -> pd.Index:
    """Return dates or durations in microseconds, marked with their kind so that the two never match."""
    if (times := _times(levels)) is None:
        return pd.Index([None] * len(levels))
    if getattr(times, "tz", None):
        times = (times.tz_convert(zone) if zone else times).tz_localize(None)
    return times.dtype.kind + pd.Index(times.as_unit("us").to_numpy().astype(np.int64)).astype(str)


_instants, _clock_times = partial(_time_keys, "UTC"), partial(_time_keys, None)
