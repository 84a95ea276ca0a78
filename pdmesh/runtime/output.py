"""Writes a command's files and standard output whole, or else fails with one line."""

import contextlib
import errno
import os
import sys
import uuid
from pathlib import Path

from pdmesh.errors import ExitError

STDOUT = 1
NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class WriteError(ExitError):
    """Output couldn't be written, and no part of it was left behind."""


def write_whole(path: Path, text: str) -> None:
    """After a failure, the path holds what it held before."""
    try:
        if path.exists() and not path.is_file():  # A device or a pipe must not be replaced.
            path.write_text(text, "utf-8")
        else:
            _replace(Path(os.path.realpath(path)), text)
    except OSError as error:
        raise WriteError(f"can't write {path}: {error.strerror}") from None


def _replace(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with partial.open("x", encoding="utf-8") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())  # A network file system may report a full disk only now.
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def show(text: str, end: str = "\n") -> None:
    """Prints at once. If the output is a file without room, it keeps no part of this text."""
    size_before = os.fstat(STDOUT).st_size
    try:
        # Under PYTHONUNBUFFERED, `print` would drop the rest of a short write without an error.
        with open(STDOUT, "wb", closefd=False) as stdout:
            stdout.write((text + end).encode(sys.stdout.encoding, "backslashreplace"))
    except OSError as error:
        if error.errno not in NO_ROOM:
            raise
        with contextlib.suppress(OSError):  # A device can't be truncated.
            os.ftruncate(STDOUT, size_before)
            os.lseek(STDOUT, size_before, os.SEEK_SET)
        raise WriteError(f"can't write standard output: {error.strerror}") from None


def show_figures(text: str) -> None:
    """Works as `show` does, but the error carries the text, which no file holds."""
    try:
        show(text)
    except WriteError as error:
        raise WriteError(f"{error}; the figures were: {' '.join(text.split())}") from None
