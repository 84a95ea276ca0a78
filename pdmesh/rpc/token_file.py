"""The file in which `pdmesh up` leaves its cluster token, for the same user's other commands.

It is named after the bootstrap's port, and counts only while `up` holds a lock on it.
"""

import contextlib
import fcntl
import os
import stat
import tempfile
from collections.abc import Iterator
from pathlib import Path


def _path(port: int) -> Path:
    """Raises OSError unless its folder is this user's alone."""
    folder = Path(tempfile.gettempdir(), f"pdmesh-{os.getuid()}")
    found = folder.lstat()
    if found.st_uid != os.getuid() or found.st_mode & 0o077 or not stat.S_ISDIR(found.st_mode):
        raise PermissionError(f"{folder} is not a folder that only this user can open")
    return folder / f"{port}.token"


@contextlib.contextmanager
def publish(port: int, token: str) -> Iterator[Path]:
    Path(tempfile.gettempdir(), f"pdmesh-{os.getuid()}").mkdir(0o700, exist_ok=True)
    path = _path(port)
    path.unlink(missing_ok=True)
    with open(path, "x", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        file.write(token)
        file.flush()
        fcntl.flock(file, fcntl.LOCK_EX)
        try:
            yield path
        finally:
            path.unlink(missing_ok=True)


def read(port: int) -> str:
    """Empty if no `up` of this user's has that port."""
    with contextlib.suppress(OSError), _path(port).open() as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return file.read()
    return ""
