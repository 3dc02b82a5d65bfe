"""Building families, effects and priors from a document, whose keys are the fields of their dataclasses."""

import re
from collections.abc import Collection
from dataclasses import MISSING, fields
from types import UnionType
from typing import Any, Union, get_args, get_origin, get_type_hints

from nestla import priors, terms
from nestla.app.documents.matrices import load_matrix_file
from nestla.app.documents.reader import DocumentSection
from nestla.data.files.graphs import load_graph_file
from nestla.families import FAMILIES, SURVIVAL_FAMILIES, Gaussian
from nestla.families.base import Family
from nestla.parameters.declared import ESTIMATE, Hyperparameter
from nestla.priors import Prior
from nestla.terms.base import Term

_FORMULA_ONLY = (terms.Fixed, terms.RandomEffects, terms.Smooth)  # Their fields are parsed formulas.
_FILE_KEYS = {"graph": "graph_file", "graphs": "graph_files"}  # These fields can be read from files instead.


def _exported(module: Any) -> list[type]:
    return [kind for name in module.__all__ if isinstance(kind := getattr(module, name), type)]


FAMILY_TYPES = {kind.key.replace("-", "_"): kind for kind in (*FAMILIES, *SURVIVAL_FAMILIES)}
EFFECT_TYPES = {
    re.sub(r"(?<=[a-z])(?=[A-Z]{2})|(?<=[A-Z]{2})(?=[A-Z][a-z])", "_", kind.__name__).lower(): kind
    for kind in _exported(terms)
    if kind not in _FORMULA_ONLY
}
PRIOR_TYPES = {
    re.sub(r"(?<=.)(?=[A-Z][a-z])|(?<=[a-z])(?=[A-Z])|(?<=^PC)", "_", kind.__name__.removesuffix("Prior")).lower(): kind
    for kind in _exported(priors)
    if kind is not Prior
}


def read_family(parent: DocumentSection, **beside: Any) -> Family:
    """Return the family that `likelihood` names or describes. `beside` holds keys given next to it, such as `sigma`."""
    given = parent.content.get("likelihood") or Gaussian.key
    section = parent.inner("likelihood", {"family": given} if isinstance(given, str) else given)
    for key in beside.keys() & section.content.keys():
        raise parent.error(f"'{key}' is given both inside the likelihood and beside it.")
    section = parent.inner("likelihood", section.content | beside)
    kind = section.choice("family", FAMILY_TYPES)
    return _build(kind, section, ["family", "sigma"] if kind is Gaussian else ["family"])


def read_effect(section: DocumentSection) -> Term:
    kind = section.choice("type", EFFECT_TYPES)
    if (name := section.get("name", str)) == "fixed":
        raise section.error("the name 'fixed' is reserved for the fixed effects.")
    for slot, key in _FILE_KEYS.items():
        if key in section and slot in get_type_hints(kind):
            if slot in section:
                raise section.error(f"give '{slot}' or '{key}', not both.")
            content = {own: value for own, value in section.content.items() if own != key}
            read = read_graph_file if slot == "graph" else _read_graph_files
            section = DocumentSection(content | {slot: read(section, key)}, section.file, section.place)
    return _build(kind, section, ["type"], f"{name}.")


def read_graph_file(section: DocumentSection, key: str) -> dict[str, Any]:
    path = section.file.parent / section.get(key, str, "")
    with section.blamed():
        return load_graph_file(path)


def read_matrix_file(section: DocumentSection, key: str) -> Any:
    path = section.file.parent / section.get(key, str, "")
    with section.blamed():
        return load_matrix_file(path)


def _read_graph_files(section: DocumentSection, key: str) -> dict[str, Any]:
    files = section.section(key)
    return {period: read_graph_file(files, period) for period in files.content}


def read_prior(section: DocumentSection) -> Prior:
    return _build(section.choice("type", PRIOR_TYPES), section, ["type"])


def read_priors(document: DocumentSection) -> dict[str, object]:
    """Return a document's `priors` by name. Each is a prior, or a number that fixes a hyperparameter."""
    section = document.section("priors")
    return {
        name: read_prior(section.section(name)) if isinstance(prior, dict) else section.get(name, float)
        for name, prior in section.content.items()
    }


def with_defaults(content: dict[str, Any], kind: Any) -> dict[str, Any]:
    """Return a section's content with the defaults of the dataclass `kind` for the keys that it left out."""
    plain = (item for item in fields(kind) if item.repr and isinstance(item.default, str | int | float))
    return {item.name: item.default for item in plain} | {k: v for k, v in content.items() if v is not None}


def _build(kind: Any, section: DocumentSection, also_required: Collection[str] = (), prefix: str = "") -> Any:
    hints = get_type_hints(kind)
    slots = {item.name: item for item in fields(kind) if item.init and item.repr}  # A fit sets the other fields.
    required = [key for key, item in slots.items() if item.default is MISSING and item.default_factory is MISSING]
    section.expect([*also_required, *required], [*slots, *(key for slot, key in _FILE_KEYS.items() if slot in slots)])
    given = {key: _value(section, key, hints[key], prefix) for key in slots if section.content.get(key) is not None}
    with section.blamed():
        return kind(**given)


def _value(section: DocumentSection, key: str, hint: Any, prefix: str) -> Any:
    value, options = section.content[key], get_args(hint) if get_origin(hint) in (Union, UnionType) else (hint,)
    if Hyperparameter in options:
        if isinstance(value, dict):
            return _build(Hyperparameter, section.inner(key, {"name": prefix + key} | value))
        if value == ESTIMATE.value:
            return ESTIMATE
        if type(value) not in (int, float):
            raise section.error(f"'{key}' must be a number, 'estimate' or a mapping with 'initial', not {value!r:.60}.")
    if Prior in options:
        return read_prior(section.section(key))
    kinds = [list if get_origin(option) else option for option in options]
    plain = tuple(kind for kind in kinds if kind in (str, bool, int, float, list))
    value = section.get(key, plain) if plain else value
    return tuple(value) if plain and isinstance(value, list) else value
