"""Writing a file or directory so that it appears whole or not at all."""

import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

from nestla.numerics.runtime.signals import postponed


def require_new(path: Path) -> None:
    if os.path.lexists(path):
        raise FileExistsError(f"'{path}' already exists. Choose a new name, or remove it first.")


@contextmanager
def staged(path: Path) -> Iterator[Path]:
    """Yield a temporary path to write a file or directory to, and then move it to `path` in one step."""
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with postponed(fatal=True), ExitStack() as cleanup:
            # On Windows, files that are made under `mkdtemp` stay private to their owner even after they are moved.
            (scratch := path.parent / f".nestla-{uuid.uuid4().hex[:12]}").mkdir()
            cleanup.callback(shutil.rmtree, scratch)
            yield (draft := scratch / "draft")
            for written in filter(Path.is_file, draft.iterdir()) if draft.is_dir() else [draft]:
                # Only Windows needs write access to flush a file, and cloud volumes refuse to reopen one for writing.
                with written.open("rb+" if os.name == "nt" else "rb") as file:
                    os.fsync(file.fileno())
            draft.replace(path)
    except OSError as error:
        if error.errno:  # The name of the draft would mean nothing to the user.
            raise OSError(error.errno, error.strerror, str(path)) from None
        raise


def write_npz(path: Path, arrays: dict[str, Any]) -> None:
    """Write an `.npz` file from start to end, since cloud volumes refuse the seeks of an ordinary zip writer."""
    with path.open("wb") as file:
        stream: Any = SimpleNamespace(write=file.write, flush=file.flush, read=file.read)
        np.savez(stream, allow_pickle=False, **arrays)
