"""Reading a YAML file into sections whose errors name their place in the file."""

import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any, ClassVar, TypeVar

import yaml

from nestla.arguments import as_path
from nestla.data.files.text import read_small_text
from nestla.errors import ConfigurationError, NestlaError, suggestion

T = TypeVar("T")
_KINDS = {str: "text", bool: "true or false", int: "a whole number", float: "a number", list: "a list"}


@dataclass(frozen=True)
class DocumentSection:
    content: Any
    file: Path
    place: str = ""

    def __post_init__(self) -> None:
        if not isinstance(self.content, dict):
            found = "nothing" if self.content is None else repr(self.content)
            raise self.error(f"expected keys and their values, but found {found:.60}.")

    @classmethod
    def read(cls, path: str | PathLike[str]) -> "DocumentSection":
        return cls(read_yaml(as_path(path)), as_path(path))

    def __contains__(self, key: str) -> bool:
        return key in self.content

    def error(self, problem: str) -> ConfigurationError:
        return ConfigurationError(f"In {self.place + ' of ' if self.place else ''}'{self.file}': {problem}")

    @contextmanager
    def blamed(self) -> Iterator[None]:
        """Re-raise an error from a constructor as a `ConfigurationError` that names this section."""
        try:
            yield
        except (NestlaError, OSError, TypeError) as error:
            raise self.error(str(error)) from None

    def expect(self, required: Collection[str], optional: Collection[str] = ()) -> "DocumentSection":
        known = [*required, *optional]
        for key in (key for key in self.content if key not in known):
            raise self.error(f"unknown key '{key}'. {suggestion(key, known)}")
        for key in (key for key in required if self.content.get(key) is None):
            raise self.error(f"the key '{key}' is required.")
        return self

    def get(self, key: str, kinds: type | tuple[type, ...], default: Any = None) -> Any:
        """Return the value of a key after checking its type, or `default` if the key is absent or empty."""
        value, kinds = self.content.get(key), kinds if isinstance(kinds, tuple) else (kinds,)
        if value is None:
            return default
        if type(value) not in kinds and not (type(value) is int and float in kinds):
            raise self.error(f"'{key}' must be {' or '.join(_KINDS[kind] for kind in kinds)}, not {value!r:.60}.")
        return value

    def choice(self, key: str, choices: Mapping[str, T], default: str | None = None) -> T:
        if (name := self.get(key, str, default)) is None:
            raise self.error(f"the key '{key}' is required. {suggestion('', choices)}")
        if name not in choices:
            raise self.error(f"unknown {key} '{name}'. {suggestion(name, choices)}")
        return choices[name]

    def word(self, key: str, *words: str) -> str:
        """Return the value of a key, which must be one of `words`. The first of them is the default."""
        return self.choice(key, {word: word for word in words}, words[0])

    def section(self, key: str) -> "DocumentSection":
        content = self.content.get(key)
        return self.inner(key, {} if content is None else content)

    def sections(self, key: str) -> list["DocumentSection"]:
        return [self.inner(f"{key}[{index}]", item) for index, item in enumerate(self.get(key, list, []))]

    def inner(self, key: str, content: Any) -> "DocumentSection":
        return DocumentSection(content, self.file, f"{self.place}.{key}" if self.place else str(key))


# Higher limits admit larger documents, and let a small file take more time and memory.
MOST_BYTES = 1_000_000  # the size of the file
MOST_VALUES = 200_000  # the number of values, once aliases are expanded
MOST_ALIASES = 100  # the number of aliases, each of which can multiply the size
MOST_DEPTH = 20  # the depth of nesting, which the loader follows by recursion

# YAML 1.1 would read the codes 010 and NO as 8 and False, and 1e-6 as text.
_SCALARS = {
    "null": r"~|null|Null|NULL|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": r"[-+]?(0|[1-9][0-9]{0,99})",
    "float": r"[-+]?((0|[1-9][0-9]*)(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]+)?",
}


class _Loader(getattr(yaml, "CSafeLoader", yaml.SafeLoader)):  # type: ignore[misc]
    """The safe loader with the scalars of YAML 1.2. PyYAML can be built without its faster loader in C."""

    yaml_implicit_resolvers: ClassVar = {
        None: [(f"tag:yaml.org,2002:{kind}", re.compile(rf"(?:{pattern})\Z")) for kind, pattern in _SCALARS.items()]
    }

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        mapping, seen = super().construct_mapping(node, deep), set()
        for key_node, _ in node.value:
            if (key := self.construct_object(key_node)) in seen:
                raise _refusal(f"the key '{key}' is repeated, so remove one", key_node)
            seen.add(key)
        return mapping


@dataclass
class _Extent:
    """The number of values and the depth of a YAML node, once its aliases are expanded."""

    anchor: str | None
    values: int = 1
    depth: int = 1


def read_yaml(path: Path) -> Any:
    content = read_small_text(path, MOST_BYTES, "A large graph belongs in a graph_file.")
    try:
        _check_limits(content)
        return yaml.load(content, _Loader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line if error.problem_mark else 0
        # The line is shown by `repr`, which makes a tab or a no-break space visible.
        quoted = "".join(f" The line is {text!r:.100}." for text in content.splitlines()[line : line + 1])
        raise ConfigurationError(f"'{path}' cannot be read at line {line + 1}: {error.problem}.{quoted}") from None
    except (yaml.YAMLError, UnicodeError):
        raise ConfigurationError(f"'{path}' cannot be read: it is not YAML text in UTF-8.") from None


def _check_limits(content: str) -> None:
    """Raise if the document is too large or too deep. Only the parser's events are read, so nothing is built."""
    enclosing, aliases = [_Extent(None)], 0
    anchored: dict[str | None, _Extent] = {}
    for event in yaml.parse(content, _Loader):
        if tag := getattr(event, "tag", None):
            raise _refusal(f"a document has no use for tags such as '{tag}'", event)
        if isinstance(event, yaml.CollectionStartEvent):
            enclosing.append(_Extent(event.anchor))
        elif isinstance(event, yaml.CollectionEndEvent | yaml.NodeEvent):
            if isinstance(event, yaml.AliasEvent):
                if (aliases := aliases + 1) > MOST_ALIASES:
                    raise _refusal(f"it has more than {MOST_ALIASES} aliases", event)
                if event.anchor not in anchored:
                    raise _refusal(f"the alias '{event.anchor}' names no finished value above it", event)
                finished = anchored[event.anchor]
            else:
                finished = _Extent(event.anchor) if isinstance(event, yaml.ScalarEvent) else enclosing.pop()
                anchored[finished.anchor] = finished
            enclosing[-1].values += finished.values
            enclosing[-1].depth = max(enclosing[-1].depth, finished.depth + 1)
        if enclosing[-1].values > MOST_VALUES:
            raise _refusal(f"it has more than {MOST_VALUES:,} values, counting what its aliases stand for", event)
        if len(enclosing) - 2 + enclosing[-1].depth > MOST_DEPTH:
            raise _refusal(f"it nests more than {MOST_DEPTH} deep", event)


def _refusal(problem: str, place: Any) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=problem, problem_mark=place.start_mark)
