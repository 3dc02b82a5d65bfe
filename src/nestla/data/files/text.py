"""Opening, unpacking and decoding a user's file."""

import bz2
import gzip
import io
import lzma
import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple
from unicodedata import normalize
from zipfile import ZipFile

import pyarrow as pa
from charset_normalizer import from_bytes

from nestla.errors import ConfigurationError, NestlaError, listing, suggestion
from nestla.numerics.runtime.memory import require_memory

MOST_PACKING = 100  # A higher ratio admits more repetitive files, and lets a small one take more memory.
ALWAYS_UNPACKED = 100_000_000  # Any file may unpack to this many bytes, which any machine can spare.
_UNPACKERS: dict[bytes, Callable[[Any], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"BZh": bz2.open,
    b"\xfd7zXZ": lzma.open,
    b"\x28\xb5\x2f\xfd": lambda file: pa.input_stream(file, "zstd"),
}


class Unpacked(NamedTuple):
    suffix: str
    content: bytes


@contextmanager
def opening(path: Path) -> Iterator[None]:
    """Turn the error of any library on an absent, damaged or foreign file into a `ConfigurationError`."""
    try:
        yield
    except (NestlaError, MemoryError, Warning):
        raise
    except Exception as error:
        reason = "No such file or directory" if isinstance(error, FileNotFoundError) else getattr(error, "strerror", "")
        raise ConfigurationError(f"'{path}' cannot be read: {str(reason or error).rstrip('.')}.") from None


def read_small_text(path: Path, most_bytes: int, advice: str = "") -> str:
    with opening(path), path.open("rb") as file:
        if len(content := file.read(most_bytes + 1)) > most_bytes:
            raise ConfigurationError(f"'{path}' is over the limit of {most_bytes:,} bytes. {advice}".rstrip())
        return decoded(content)


def decoded(content: bytes, encoding: str | None = None) -> str:
    """Decode Unicode, or else `encoding` or Windows-1252. Accents are composed, and every line ends in a newline."""
    candidates = [encoding] if encoding and content.isascii() else ["utf_8", "utf_16", "utf_32", encoding or "cp1252"]
    # A sample of one character turns off the guessing from language, which misreads short UTF-8 with symbols in it.
    found = from_bytes(content, 1, 1, 2.0, candidates, preemptive_behaviour=False).best()
    if found is None:
        raise ValueError(f"it is not text in Unicode or {candidates[-1]}. Name its --encoding, or save it as UTF-8")
    return normalize("NFC", str(found).removeprefix("\ufeff")).replace("\r\n", "\n").replace("\r", "\n")


def unpacked(path: Path, member: str | None) -> Unpacked:
    """Return a file's suffix and bytes, without any compression, or those of the one file in a zip archive."""
    require_memory((size := path.stat().st_size) / 2, f"Reading '{path}'")
    name, content, total = path.name.lower(), path.read_bytes(), 0
    if name.endswith(".zip"):
        check_zip(file := io.BytesIO(content), path)
        files = [each for each in ZipFile(file).namelist() if each[-1] != "/" and Path(each).name[0] != "."]
        name, content = (member := chosen(files, member)).lower(), ZipFile(file).read(member)
    while unpack := next((unpack for start, unpack in _UNPACKERS.items() if content.startswith(start)), None):
        stream, blocks = unpack(io.BytesIO(content)), []
        while block := stream.read(2**23):
            blocks.append(block)
            require_unpackable(total := total + len(block), size, path)
        content = b"".join(blocks)
    if content.startswith(b"PK\3\4"):
        check_zip(file := io.BytesIO(content), path, size)
        if "content.xml" in ZipFile(file).namelist():
            require_unpackable(32 * _ods_cells(ZipFile(file).read("content.xml")), size, path)
    suffixes = [suffix for suffix in Path(name).suffixes if suffix not in (".gz", ".bz2", ".xz", ".zst")]
    return Unpacked("".join(suffixes[-1:]), content)


def _ods_cells(xml: bytes) -> int:
    """Count the cells that an OpenDocument workbook spans. Its reader expands repeated ones, at 32 bytes each."""
    total = 0
    for sheet in xml.split(b"</table:table>"):
        row = column = height = width = 0
        for tag, attributes in re.findall(rb"<table:(?:covered-)?table-(row|cell)\b([^>]*)>", sheet):
            step = int(found[1]) if (found := re.search(rb"repeated\W+(\d+)", attributes)) else 1
            row, column = (row + step, 0) if tag == b"row" else (row, column + step)
            height, width = (row, max(width, column)) if b"office:" in attributes else (height, width)
        total += height * width
    return total


def chosen(names: Sequence[str], given: str | None = None) -> str:
    """Return the sheet of a workbook, or the file of an archive, that was asked for or is the only candidate."""
    if given not in (None, *names):
        raise ValueError(f"it has no '{given}'. {suggestion(given, names)}")
    if given is None and len(names) != 1:
        raise ValueError(f"it could be any of {listing(names)}. Choose one with --sheet" if names else "it is empty")
    return given or names[0]


def require_unpackable(size: int, packed: int, name: object) -> None:
    """Raise if a file of `packed` bytes may not unpack to `size`, so that a small file cannot fill the memory."""
    if size > (most := max(MOST_PACKING * packed, ALWAYS_UNPACKED)):
        raise ConfigurationError(
            f"'{name}' unpacks to more than {most:,} bytes, the limit for a file of its size. Store it unpacked."
        )
    require_memory(size / 4, f"Unpacking '{name}'")


def check_zip(file: BinaryIO, name: object, packed: int | None = None) -> None:
    """Raise if a zip file unpacks to too much for its size, or for the `packed` size of a file that it came in."""
    with ZipFile(file) as members:
        require_unpackable(
            sum(each.file_size for each in members.infolist()), packed or file.seek(0, os.SEEK_END), name
        )
    file.seek(0)
