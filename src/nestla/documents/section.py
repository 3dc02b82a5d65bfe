"""A mapping in a document, which knows where it is."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any, TypeVar

from nestla.arguments import as_path
from nestla.documents.reader import read_yaml
from nestla.errors import ConfigurationError, NestlaError, suggestion

T = TypeVar("T")
_KINDS = {str: "text", bool: "true or false", int: "a whole number", float: "a number", list: "a list"}


@dataclass(frozen=True)
class Section:
    content: Any
    file: Path
    place: str = ""

    def __post_init__(self) -> None:
        if not isinstance(self.content, dict):
            found = "nothing" if self.content is None else repr(self.content)
            raise self.error(f"expected keys and their values, but found {found:.60}.")

    @classmethod
    def read(cls, path: str | PathLike[str]) -> "Section":
        return cls(read_yaml(as_path(path)), as_path(path))

    def __contains__(self, key: str) -> bool:
        return key in self.content

    def error(self, problem: str) -> ConfigurationError:
        return ConfigurationError(f"In {self.place + ' of ' if self.place else ''}'{self.file}': {problem}")

    @contextmanager
    def blamed(self) -> Iterator[None]:
        """What a part of the model says of its arguments becomes an error at this place."""
        try:
            yield
        except (NestlaError, OSError, TypeError) as error:
            raise self.error(str(error)) from None

    def expect(self, required: Collection[str], optional: Collection[str] = ()) -> "Section":
        known = [*required, *optional]
        for key in (key for key in self.content if key not in known):
            raise self.error(f"unknown key '{key}'. {suggestion(key, known)}")
        for key in (key for key in required if self.content.get(key) is None):
            raise self.error(f"the key '{key}' is required.")
        return self

    def get(self, key: str, kinds: type | tuple[type, ...], default: Any = None) -> Any:
        """An empty value is an absent one."""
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
        """One of some words, of which the first is the default."""
        return self.choice(key, {word: word for word in words}, words[0])

    def section(self, key: str) -> "Section":
        content = self.content.get(key)
        return self.inner(key, {} if content is None else content)

    def sections(self, key: str) -> list["Section"]:
        return [self.inner(f"{key}[{index}]", item) for index, item in enumerate(self.get(key, list, []))]

    def inner(self, key: str, content: Any) -> "Section":
        return Section(content, self.file, f"{self.place}.{key}" if self.place else str(key))
