"""The bytes and the text of a user's file."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO
from unicodedata import normalize
from zipfile import ZipFile

from nestla.errors import ConfigurationError
from nestla.numerics.runtime.memory import require_memory

MOST_PACKING, ALWAYS_UNPACKED = 100, 100_000_000


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """A file that is absent or closed to us becomes an error of our own."""
    try:
        yield
    except OSError as error:
        raise ConfigurationError(f"'{path}' cannot be read: {error.strerror or error}.") from None


def read_small_text(path: Path, most_bytes: int, advice: str = "") -> str:
    with reading(path), path.open("rb") as file:
        content = file.read(most_bytes + 1)
    if len(content) > most_bytes:
        raise ConfigurationError(f"'{path}' is over the limit of {most_bytes:,} bytes. {advice}".rstrip())
    return decoded(content, path, None, "Save it as UTF-8.")


def decoded(content: bytes, path: Path, encoding: str | None, advice: str) -> str:
    """UTF-8 unless a byte-order mark says otherwise. Accents are composed, so that equal names are equal."""
    try:
        return normalize("NFC", content.decode(encoding or json.detect_encoding(content)).removeprefix("\ufeff"))
    except (UnicodeError, LookupError) as error:
        raise ConfigurationError(f"'{path}' cannot be read as text ({error}). {advice}") from None


def require_unpackable(size: int, packed: int, name: object) -> None:
    """A small file must not be able to fill the memory."""
    if size > (most := max(MOST_PACKING * packed, ALWAYS_UNPACKED)):
        raise ConfigurationError(
            f"'{name}' unpacks to more than {most:,} bytes, the limit for a file of its size. Store it unpacked."
        )
    require_memory(size / 4, f"Unpacking '{name}'")


def check_zip(file: BinaryIO, name: object) -> None:
    with ZipFile(file) as members:
        require_unpackable(sum(member.file_size for member in members.infolist()), file.seek(0, os.SEEK_END), name)
    file.seek(0)
