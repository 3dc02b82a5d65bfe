"""Writing a file or directory so that it appears whole or not at all."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from nestla.numerics.runtime.signals import postponed


def require_new(path: Path) -> None:
    if os.path.lexists(path):
        raise FileExistsError(f"'{path}' already exists. Choose a new name, or remove it first.")


@contextmanager
def staged(path: Path) -> Iterator[Path]:
    """Yield a path to write to. What is there at the end moves to `path` in one step."""
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with postponed(fatal=True), tempfile.TemporaryDirectory(dir=path.parent, prefix=".nestla-") as scratch:
            draft = Path(scratch) / "draft"
            yield draft
            for written in draft.iterdir() if draft.is_dir() else [draft]:
                with written.open("rb+") as file:
                    os.fsync(file.fileno())
            draft.replace(path)
    except OSError as error:
        if error.errno:  # the draft's name would mean nothing to the user
            raise OSError(error.errno, error.strerror, str(path)) from None
        raise
