"""An `.npz` file of arrays, with one that holds the JSON of a document and one that holds a checksum of the rest."""

import io
import json
import os
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, BinaryIO, Literal

import numpy as np

from nestla import __version__
from nestla.arguments import as_path
from nestla.data.files.atomic import staged, write_npz
from nestla.data.files.text import check_zip
from nestla.errors import ConfigurationError, NestlaError
from nestla.numerics.runtime.threads import running
from nestla.storage import format_1
from nestla.storage.draws import DRAWS
from nestla.storage.joint import ANY_MODEL

FORMAT_VERSION = 2
SCHEMAS = {"model": ANY_MODEL, "posterior": DRAWS}

Kind = Literal["model", "posterior"]
PathLike = str | os.PathLike[str]


def write_archive(path: PathLike, kind: Kind, saved: Any) -> Path:
    """Write a `SavedModel` or `SavedDraws`, whole or not at all. The file gets the suffix `.npz` if it lacks it."""
    return write_document(_with_suffix(as_path(path)), kind, SCHEMAS[kind].write(saved))


def write_document(path: Path, kind: Kind, document: Any) -> Path:
    """Write a plain document, each of whose arrays becomes a member of the archive."""
    arrays: dict[str, Any] = {}

    def set_aside(array: Any) -> dict[str, str]:
        arrays[name := f"a{len(arrays)}"] = array
        return {"array": name}

    header = {"format": FORMAT_VERSION, "kind": kind, "written_by": __version__, "content": document}
    arrays["nestla"] = np.frombuffer(json.dumps(header, allow_nan=False, default=set_aside).encode(), np.uint8)
    with staged(path) as draft:
        write_npz(draft, {"checksum": checksum(arrays)} | arrays)
    return path


def read_archive(source: PathLike | bytes, kind: Kind) -> Any:
    """Return the `SavedModel` or `SavedDraws` of a file, given its name (with or without its suffix) or contents."""
    document = read_document(source, kind)
    try:
        with running(None):
            return SCHEMAS[kind].read(document)
    except Exception as error:  # whatever the constructors make of parts that do not fit together
        raise ConfigurationError(
            f"'{_name_of(source)}' holds no valid {kind}: {str(error).rstrip('.')}. Use the original, or fit again."
        ) from error


def read_document(source: PathLike | bytes, kind: Kind) -> Any:
    """Return a file's plain document, in today's format. It has not yet been checked against the schema."""
    name = _name_of(source)
    with _opened(source) as file:
        try:
            check_zip(file, name)
            with np.load(file, allow_pickle=False) as members:
                arrays = dict(members)
            is_intact = arrays.pop("checksum", None) == checksum(arrays)
            # Each array is used once, so that a small file cannot stand for a vast model.
            header = json.loads(
                arrays.pop("nestla").tobytes(),
                object_hook=lambda item: arrays.pop(item["array"], None) if item.keys() == {"array"} else item,
            )
            _check_header(header, kind, name)
            if not is_intact:
                raise ConfigurationError(f"'{name}' was changed after nestla saved it. Use the original, or fit again.")
            return format_1.upgraded(kind, header["content"], arrays) if header["format"] == 1 else header["content"]
        except NestlaError:
            raise
        except format_1.TooManyObjects as error:
            raise ConfigurationError(str(error)) from None
        except Exception as error:  # whatever a foreign or damaged file makes of the steps above
            raise ConfigurationError(
                f"'{name}' is not a {kind} saved by nestla, or is cut short or damaged."
            ) from error


def checksum(arrays: Mapping[str, Any]) -> int:
    """Return a CRC-32 of the arrays. The zip format's own miss a file that was unpacked, edited and packed again."""
    total = 0
    for name, array in sorted(arrays.items()):
        total = zlib.crc32(f"{name} {array.dtype.str} {array.shape}".encode(), total)
        total = zlib.crc32(array.ravel().view(np.uint8), total)
    return total


def _name_of(source: PathLike | bytes) -> str:
    return "<bytes>" if isinstance(source, bytes | bytearray) else str(as_path(source))


def _opened(source: PathLike | bytes) -> BinaryIO:
    if isinstance(source, bytes | bytearray):
        return io.BytesIO(source)
    path = as_path(source)
    return (path if path.is_file() else _with_suffix(path)).open("rb")


def _check_header(header: dict[str, Any], kind: str, name: str) -> None:
    if header["format"] > FORMAT_VERSION:
        raise ConfigurationError(
            f"'{name}' was saved by nestla {header['written_by']}, in a newer format. Upgrade nestla."
        )
    if header["format"] not in range(1, FORMAT_VERSION + 1):
        raise ConfigurationError(f"'{name}' is in the format {header['format']}, which no release has written.")
    if header["kind"] != kind:
        other = "load_posterior" if kind == "model" else "load"
        raise ConfigurationError(f"'{name}' holds a {header['kind']}, not a {kind}. Open it with nestla.{other}.")


def _with_suffix(path: Path) -> Path:
    return path if path.suffix == ".npz" else path.with_name(f"{path.name}.npz")
