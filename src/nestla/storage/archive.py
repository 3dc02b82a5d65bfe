"""An `.npz` file of arrays, with one that holds JSON and one that holds a checksum of the rest."""

import io
import json
import os
import zlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

import numpy as np

from nestla import __version__
from nestla.arguments import as_path
from nestla.data.files.atomic import staged
from nestla.data.files.text import check_zip
from nestla.errors import ConfigurationError, NestlaError
from nestla.storage.objects import Decoder, Encoder

FORMAT_VERSION = 1

Loaded = TypeVar("Loaded")
PathLike = str | os.PathLike[str]


def write_archive(path: PathLike, kind: str, content: dict[str, Any]) -> Path:
    """The file appears whole or not at all. It gets the suffix `.npz` if it lacks it."""
    encoder, path = Encoder(), _with_suffix(as_path(path))
    header = {"format": FORMAT_VERSION, "kind": kind, "written_by": __version__, "content": encoder.encode(content)}
    arrays = {"nestla": np.frombuffer(json.dumps(header, allow_nan=False).encode(), np.uint8), **encoder.arrays}
    with staged(path) as draft, draft.open("wb") as file:
        np.savez(file, allow_pickle=False, checksum=checksum(arrays), **arrays)
    return path


def read_archive(source: PathLike | bytes, kind: str, restore: Callable[[dict[str, Any]], Loaded]) -> Loaded:
    """`source` is a file's name, with or without its suffix, or its contents."""
    path, file = _opened(source)
    with file:
        try:
            check_zip(file, path)
            with np.load(file, allow_pickle=False) as members:
                arrays = dict(members)
            header = json.loads(arrays["nestla"].tobytes())
            _check_header(header, kind, path)
            if arrays.pop("checksum") != checksum(arrays):
                raise ConfigurationError(f"'{path}' was changed after nestla saved it. Use the original, or fit again.")
            return restore(Decoder(arrays).decode(header["content"]))
        except NestlaError:
            raise
        except Exception as error:  # whatever a foreign or damaged file makes of the steps above
            raise ConfigurationError(
                f"'{path}' is not a {kind} saved by nestla, or is cut short or damaged."
            ) from error


def checksum(arrays: Mapping[str, Any]) -> int:
    """The zip format's own checksums miss a file that was unpacked, edited and packed again."""
    total = 0
    for name, array in sorted(arrays.items()):
        total = zlib.crc32(f"{name} {array.dtype.str} {array.shape}".encode(), total)
        total = zlib.crc32(array.ravel().view(np.uint8), total)
    return total


def _opened(source: PathLike | bytes) -> tuple[str, BinaryIO]:
    if isinstance(source, bytes | bytearray):
        return "<bytes>", io.BytesIO(source)
    path = as_path(source)
    return str(path), (path if path.is_file() else _with_suffix(path)).open("rb")


def _check_header(header: dict[str, Any], kind: str, path: str) -> None:
    if header["format"] > FORMAT_VERSION:
        raise ConfigurationError(
            f"'{path}' was saved by nestla {header['written_by']}, in a newer format. Upgrade nestla."
        )
    if header["kind"] != kind:
        other = "load_posterior" if kind == "model" else "load"
        raise ConfigurationError(f"'{path}' holds a {header['kind']}, not a {kind}. Open it with nestla.{other}.")


def _with_suffix(path: Path) -> Path:
    return path if path.suffix == ".npz" else path.with_name(f"{path.name}.npz")
