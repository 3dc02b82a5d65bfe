"""A file whose checksum has been forged is refused on loading, or else holds a model that works."""

import copy
import io
import json
import re
import warnings
from functools import cache

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from saved_answers import CORPUS, RECORDED, opened, questions, rows_of

import nestla
from nestla.storage.archive import SCHEMAS, checksum
from nestla.storage.schema import REQUIRED, records_in

FILES = [name for name in RECORDED["files"] if (CORPUS / name).stat().st_size < 100_000]
OPTIONAL = {
    (record.name, name)
    for record in records_in(*SCHEMAS.values())
    for name, field in record.fields.items()
    if field.default is not REQUIRED
}
VALUES = [None, True, -1, 0, 1, 2, 1000, 10**30, 0.5, -0.5, 1e300, "", "x", "Node", "ar1", [], {}, [0], ["x"]]


def with_first(value):
    def alter(array):
        altered = array.astype(float) if isinstance(value, float) else array.copy()
        altered.flat[0] = value
        return altered

    return alter


ALTERATIONS = [
    lambda a: a[1:],
    lambda a: a[..., 1:],
    lambda a: np.concatenate([a, a[:1]]),
    lambda a: a[None],
    lambda a: a[::-1],
    lambda a: a * 1000,
    lambda a: a * 0,
    lambda a: -a,
    lambda a: a.astype(float),
    lambda a: a.astype(int),
    with_first(10**9),
    with_first(np.nan),
    with_first(np.inf),
]


@cache
def members(name, version, folder):
    """Return the header and the other arrays of a file of the corpus, in either format."""
    with np.load(CORPUS / name if version == 1 else opened(name).save(folder / "anew")) as file:
        arrays = {key: file[key] for key in file if key != "checksum"}
    return json.loads(arrays.pop("nestla").tobytes()), arrays


def forged(name, header, arrays):
    """Return what is loaded from an archive of these members, whose checksum is right."""
    arrays = arrays | {"nestla": np.frombuffer(json.dumps(header).encode(), np.uint8)}
    np.savez(file := io.BytesIO(), checksum=checksum(arrays), **arrays)
    return (nestla.load if RECORDED["files"][name]["kind"] == "model" else nestla.load_posterior)(file.getvalue())


def places(value):
    """Yield each container in some JSON with each of its keys, but only the ends of a long list."""
    keys = value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    for key in [0, len(value) - 1] if isinstance(value, list) and len(value) > 20 else keys:
        yield value, key
        yield from places(value[key])


def refused_or_usable(name, header, arrays, excused=()):
    """Ask whatever loads all that the original could answer: predictions with limits, its summary and its effects."""
    try:
        loaded = forged(name, header, arrays)
    except nestla.ConfigurationError:
        return
    entry = RECORDED["files"][name]
    # A mixture's components are factorised when they are used. Only then can one prove not to be positive definite.
    excused += (nestla.InferenceConvergenceError,) * (loaded._fit.engine == "inla")
    asked = questions(loaded, rows_of(entry["rows"]), entry["times"], entry["terms"])
    with warnings.catch_warnings(action="ignore"):
        for question in (lambda: str(loaded.summary()), *map(asked.get, entry["answers"])):
            try:
                question()
            except excused:
                continue
            except nestla.ModelValidationError as error:
                # A renamed term has no effect under its old name, and a sound model of absurd size can overflow.
                assert re.search("adds no effect of its own|must be finite|to below inf", str(error))


@pytest.mark.parametrize("version", [1, 2])
@settings(max_examples=80)
@given(st.sampled_from(FILES), st.integers(0, 10**6), st.sampled_from(ALTERATIONS))
def test_an_altered_array_is_refused_or_gives_a_model_that_works(tmp_path_factory, version, name, place, alter):
    header, arrays = members(name, version, tmp_path_factory.getbasetemp())
    names = [key for key, array in arrays.items() if array.size and array.ndim and array.dtype.kind in "if"]
    key = names[place % len(names)]
    with np.errstate(all="ignore"):
        altered = arrays | {key: alter(arrays[key])}
    # Other levels, or another mesh, make a sound model that the rows do not suit.
    refused_or_usable(name, header, altered, (nestla.DataContractError,))


@pytest.mark.parametrize("version", [1, 2])
@settings(max_examples=120)
@given(st.sampled_from(FILES), st.integers(0, 10**6), st.sampled_from([*VALUES, ...]))
def test_any_value_in_the_header_is_refused_or_gives_a_model_that_works(tmp_path_factory, version, name, place, value):
    header, arrays = members(name, version, tmp_path_factory.getbasetemp())
    every = list(places(header := copy.deepcopy(header)))
    container, key = every[place % len(every)]
    if value is ...:
        del container[key]
    else:
        container[key] = value
    # Likewise another name for a level or a term
    refused_or_usable(name, header, arrays, (nestla.DataContractError, nestla.UnknownNameError))


@settings(max_examples=100)
@given(st.sampled_from(FILES), st.integers(0, 10**6), st.sampled_from(["missing", "unknown", "type"]))
def test_a_field_that_is_missing_unknown_or_of_another_type_is_refused(tmp_path_factory, name, place, fault):
    header, arrays = members(name, 2, tmp_path_factory.getbasetemp())
    header = copy.deepcopy(header)
    fields = [(record, key) for record, key in places(header["content"]) if isinstance(key, str) and key != "array"]
    fields = [(record, key) for record, key in fields if (record.get("kind"), key) not in OPTIONAL]
    record, key = fields[place % len(fields)]
    if fault == "missing":
        del record[key]
    else:
        record["surplus" if fault == "unknown" else key] = {"kind": "surplus"}
    with pytest.raises(nestla.ConfigurationError, match="holds no valid"):
        forged(name, header, arrays)


@pytest.mark.parametrize("name", ["limited_slopes.npz", "aliased_sparse.npz", "lags.npz", "globe.npz"])
def test_every_array_is_checked_for_its_shape_and_its_values(name, tmp_path_factory):
    header, arrays = members(name, 2, tmp_path_factory.getbasetemp())
    levels = [record[key] for record, key in places(header) if key == "levels"]
    for key, array in arrays.items():
        if array.size and array.dtype.kind in "if" and {"array": key} not in levels:
            is_origin = array.shape == (1,) and array.dtype.kind == "i"
            beyond = with_first(np.nan if array.dtype.kind == "f" or is_origin else 10**9)
            for altered in (array[None], beyond(array)):
                with pytest.raises(nestla.ConfigurationError, match="holds no valid"):
                    forged(name, header, arrays | {key: altered})


def test_a_refusal_says_where_the_fault_is(tmp_path_factory):
    header, arrays = members("informed.npz", 2, tmp_path_factory.getbasetemp())
    (header := copy.deepcopy(header))["content"]["specification"]["responses"][0]["family"]["sigma_floor"] = -1
    place = "specification.responses.0.family.sigma_floor: expected number ≥ 0, and found -1"
    with pytest.raises(nestla.ConfigurationError, match=place):
        forged("informed.npz", header, arrays)
