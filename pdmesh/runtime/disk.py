"""Turns the errors that a full disk causes into one line."""

import errno
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager

from pdmesh.errors import ExitError

NO_ROOM = (os.strerror(errno.ENOSPC), os.strerror(errno.EDQUOT))
NO_TEMPORARY_FOLDER = "No usable temporary directory"
"""`tempfile` says this when it can write in none of the folders that it knows."""


@contextmanager
def explaining_full_disk() -> Iterator[None]:
    """torch and Ray pass on only an error's text, so that is what identifies it."""
    try:
        yield
    except (OSError, RuntimeError) as error:
        if NO_TEMPORARY_FOLDER in str(error):
            remedy = "make room, or set TMPDIR"
            raise ExitError(f"every temporary folder is full or read-only; {remedy}") from None
        for reason in NO_ROOM:
            if reason in str(error):
                guess = f"a file (temporary ones go in {tempfile.tempdir or '$TMPDIR'})"
                path = getattr(error, "filename", None) or guess
                raise ExitError(f"can't write {path}: {reason}") from None
        raise
