"""The types of which the file format is made.

Each type writes a live value as a plain one, and checks a plain one as it reads it back. A plain value is None, a
boolean, a number, a string, a NumPy array, or a list or dictionary of those.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from numbers import Integral, Real
from typing import Any, NamedTuple

import numpy as np

from nestla.errors import ModelValidationError, listing

Fields = dict[str, Any]

REQUIRED: Any = object()


class SchemaError(ValueError):
    """A plain value that its type does not allow. `path` leads to it from the top of the document."""

    def __init__(self, problem: str) -> None:
        self.problem, self.path = problem, list[str]()

    def __str__(self) -> str:
        return f"{'.'.join(self.path)}: {self.problem}" if self.path else self.problem


@contextmanager
def at(place: str) -> Iterator[None]:
    """Add a step to the path of any error. What a constructor refuses is an error of the schema too."""
    try:
        yield
    except SchemaError as error:
        error.path.insert(0, place)
        raise
    except (ValueError, TypeError, LookupError) as cause:
        refusal = SchemaError(str(cause))
        refusal.path.append(place)
        raise refusal from cause


class Type:
    """The base class of types. `name` is how errors and the manual call one, and `parts` are the types within it."""

    name: str
    parts: tuple["Type", ...] = ()

    def takes(self, value: Any) -> bool:
        """Return whether this is the type that writes a live value, where there is a choice of several."""
        return True

    def matches(self, plain: Any) -> bool:
        """Return whether a plain value is of this type. What it holds is checked when it is read."""
        raise NotImplementedError

    def write(self, value: Any) -> Any:
        return value

    def build(self, plain: Any) -> Any:
        """Return the live value of a plain one that `matches`."""
        return plain

    def read(self, plain: Any) -> Any:
        if not self.matches(plain):
            found = f"an array of {plain.dtype} and shape {plain.shape}" if isinstance(plain, np.ndarray) else plain
            raise SchemaError(f"expected {self.name}, and found {found!s:.60}")
        return self.build(plain)

    def __call__(self, get: Callable[[Any], Any], default: Any = REQUIRED) -> "Field":
        """Return a field of this type."""
        return Field(self, get, default)

    def __or__(self, other: "Type | None") -> "Either":
        return Either(self, other or NULL)


class Field(NamedTuple):
    """`get` takes the field's value from a live object. `default` is the live value for a file that lacks it."""

    type: Type
    get: Callable[[Any], Any]
    default: Any


class Simple(Type):
    """A value that JSON holds directly. NumPy's scalars and other kinds of number are written as Python's."""

    def __init__(self, name: str, live: Any, is_valid: Callable[[Any], bool]) -> None:
        self.name, self._live, self._is_valid = name, live, is_valid

    def takes(self, value: Any) -> bool:
        return isinstance(value, self._live)

    def matches(self, plain: Any) -> bool:
        return self._is_valid(plain)

    def write(self, value: Any) -> Any:
        if isinstance(value, np.generic):
            return value.item()
        return float(value) if isinstance(value, Real) and not isinstance(value, int) else value


def whole(low: int = 0, high: float = math.inf) -> Type:
    name = f"integer ≥ {low}" if high == math.inf else f"integer from {low} to {high}"
    return Simple(name, Integral, lambda plain: type(plain) is int and low <= plain <= high)


class _Number(Simple):
    """An integer stays one, since it is printed as it was given, unless it is too large for NumPy."""

    def __init__(self, name: str, is_in_range: Callable[[float], bool]) -> None:
        super().__init__(name, Real, lambda v: type(v) in (int, float) and math.isfinite(v) and is_in_range(v))

    def build(self, plain: Any) -> Any:
        return plain if abs(plain) < 2**63 else float(plain)


def choice(*words: str) -> Type:
    return Simple(" or ".join(f'"{word}"' for word in words), str, lambda plain: type(plain) is str and plain in words)


NULL = Simple("null", type(None), lambda plain: plain is None)
FLAG = Simple("boolean", bool | np.bool_, lambda plain: type(plain) is bool)
TEXT = Simple("text", str, lambda plain: type(plain) is str)
COUNT = whole()
NUMBER = _Number("number", lambda _: True)
POSITIVE = _Number("number > 0", lambda value: value > 0)
NOT_NEGATIVE = _Number("number ≥ 0", lambda value: value >= 0)


class Converted(Type):
    """A type whose live values are converted to those of another. `of` is their class, if they have one."""

    def __init__(
        self, inner: Type, build: Callable[[Any], Any], get: Callable[[Any], Any], of: Any = object, name: str = ""
    ) -> None:
        self.name, self.parts = name or inner.name, (inner,)
        self._inner, self._build, self._get, self._of = inner, build, get, of

    def takes(self, value: Any) -> bool:
        return value is not None and isinstance(value, self._of)

    def matches(self, plain: Any) -> bool:
        return self._inner.matches(plain)

    def write(self, value: Any) -> Any:
        return self._inner.write(self._get(value))

    def build(self, plain: Any) -> Any:
        return self._build(self._inner.build(plain))


class Either(Type):
    """Any of several types. The first that fits is used, and more can be added for a type that holds itself."""

    def __init__(self, *options: Type, name: str = "") -> None:
        self.parts = options
        self.name = name or " or ".join(option.name for option in options)

    def add(self, *options: Type) -> None:
        self.parts += options

    def takes(self, value: Any) -> bool:
        return any(option.takes(value) for option in self.parts)

    def matches(self, plain: Any) -> bool:
        return any(option.matches(plain) for option in self.parts)

    def write(self, value: Any) -> Any:
        for option in self.parts:
            if option.takes(value):
                return option.write(value)
        raise ModelValidationError(
            f"A model with a {type(value).__name__} of your own holds code, so only pickle can save it."
        )

    def build(self, plain: Any) -> Any:
        return next(option for option in self.parts if option.matches(plain)).build(plain)


EXTENDED = Converted(
    NUMBER | choice("inf", "-inf", "nan"),
    float,
    lambda value: float(value) if math.isfinite(value) else str(float(value)),
    Real,
    "extended number",
)


class ListOf(Type):
    """A list of `least` to `most` items, which is read as a tuple."""

    def __init__(self, item: Type, least: int = 0, most: float = math.inf) -> None:
        count = f"{least} × " if least == most else f"{least} to {most} × " if most < math.inf else ""
        self.name, self.parts = f"[{count}{item.name}{', not empty' * (least == 1 and not count)}]", (item,)
        self._item, self._least, self._most = item, least, most

    def takes(self, value: Any) -> bool:
        return isinstance(value, list | tuple)

    def matches(self, plain: Any) -> bool:
        return type(plain) is list and self._least <= len(plain) <= self._most

    def write(self, value: Any) -> Any:
        return list(map(str if self._item is TEXT else self._item.write, value))

    def build(self, plain: Any) -> Any:
        if self._item is TEXT and set(map(type, plain)) <= {str}:  # there may be a million levels
            return tuple(plain)
        items = []
        for index, item in enumerate(plain):
            with at(str(index)):
                items.append(self._item.read(item))
        return tuple(items)


class Named(Type):
    """Values by name. They are a list of pairs, so that a user's name is never taken for one of the format's."""

    def __init__(self, item: Type) -> None:
        self.name, self.parts, self._item = f"{{name: {item.name}}}", (item,), item

    def takes(self, value: Any) -> bool:
        return isinstance(value, Mapping)

    def matches(self, plain: Any) -> bool:
        return type(plain) is list and all(type(p) is list and len(p) == 2 and type(p[0]) is str for p in plain)

    def write(self, value: Any) -> Any:
        return [[str(name), self._item.write(item)] for name, item in value.items()]

    def build(self, plain: Any) -> Any:
        items = {}
        for name, item in plain:
            with at(name):
                if name in items:
                    raise SchemaError("the name is repeated")
                items[name] = self._item.read(item)
        return items


class Array(Type):
    """An array with so many dimensions, and a dtype of one of the `kinds`, of whose values `is_valid` is true."""

    def __init__(self, name: str, kinds: str, dimensions: int, is_valid: Callable[[Any], Any] = np.isfinite) -> None:
        self.name, self._kinds, self._dimensions, self._is_valid = name, kinds, dimensions, is_valid

    def takes(self, value: Any) -> bool:
        return isinstance(value, np.ndarray)

    def matches(self, plain: Any) -> bool:
        return isinstance(plain, np.ndarray) and plain.dtype.kind in self._kinds and plain.ndim == self._dimensions

    def write(self, value: Any) -> Any:
        """Return the array with 64-bit integers or floats, which are all that the kernels take."""
        return np.asarray(value, {"f": np.float64, "i": np.int64}.get(self._kinds))

    def build(self, plain: Any) -> Any:
        if not np.all(self._is_valid(plain)):
            raise SchemaError(f"expected {self.name}, and found a value that is out of range or not finite")
        return self.write(plain)


VECTOR, MATRIX = Array("vector", "f", 1), Array("matrix", "f", 2)
POSITIVES = Array("vector > 0", "f", 1, lambda values: np.isfinite(values) & (values > 0))
INCREASING = Array("increasing vector", "f", 1, lambda v: v.size and np.isfinite(v).all() and (np.diff(v) > 0).all())
INDICES = Array("indices", "i", 1, lambda values: values >= 0)


class Record(Type):
    """A dictionary with a `kind` and a fixed set of fields.

    Args:
        kind: The tag in a file, which never changes.
        of: The class whose instances it writes, without its subclasses. Or a test of a live value.
        build: The function that makes a live value from the fields, by name.
        about: What the manual says of the fields that do not explain themselves.
    """

    def __init__(self, kind: str, of: Any, build: Callable[[Fields], Any], about: str = "", /, **fields: Field) -> None:
        self.name, self.about, self.fields, self.of, self._build = kind, about, fields, of, build
        self.parts = tuple(field.type for field in fields.values())

    def takes(self, value: Any) -> bool:
        return type(value) is self.of if isinstance(self.of, type) else bool(self.of(value))

    def matches(self, plain: Any) -> bool:
        return type(plain) is dict and type(plain.get("kind")) is str and plain["kind"] == self.name

    def write(self, value: Any) -> Any:
        return {"kind": self.name} | {name: field.type.write(field.get(value)) for name, field in self.fields.items()}

    def build(self, plain: Any) -> Any:
        if unknown := plain.keys() - self.fields.keys() - {"kind"}:
            raise SchemaError(f"{self.name} has no field {listing(sorted(unknown))}")
        values = {}
        for name, field in self.fields.items():
            with at(name):
                if name not in plain and field.default is REQUIRED:
                    raise SchemaError("it is missing")
                values[name] = field.type.read(plain[name]) if name in plain else field.default
        return self._build(values)


def section(kind: str, about: str = "", /, **fields: Field) -> Record:
    """Return a record that has no class of its own, and is read as the dictionary of its fields."""
    return Record(kind, lambda value: value is not None, dict, about, **fields)


def itself(value: Any) -> Any:
    return value


def records_in(*types: Type) -> list[Record]:
    """Return all the records that some types can hold, each before its own parts."""
    seen: dict[Type, None] = {}
    waiting = list(reversed(types))
    while waiting:
        if (found := waiting.pop()) not in seen:
            seen[found] = None
            waiting += reversed(found.parts)
    return [found for found in seen if isinstance(found, Record)]
