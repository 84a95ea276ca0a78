"""The file in which `pdmesh up` leaves its cluster token, for the same user's other commands.

The file is named after the bootstrap's port, and counts only while `up` holds a lock on it.
"""

import contextlib
import fcntl
import os
import stat
import tempfile
from collections.abc import Iterator
from pathlib import Path


def _folder() -> Path:
    return Path(tempfile.gettempdir(), f"pdmesh-{os.getuid()}")


def _path(port: int) -> Path:
    """Raises OSError unless the token's folder is this user's alone."""
    folder = _folder()
    found = folder.lstat()
    is_open_to_others = found.st_mode & (stat.S_IRWXG | stat.S_IRWXO)
    if found.st_uid != os.getuid() or is_open_to_others or not stat.S_ISDIR(found.st_mode):
        raise PermissionError(f"{folder} is not a folder that only this user can open")
    return folder / f"{port}.token"


@contextlib.contextmanager
def publish(port: int, token: str) -> Iterator[Path]:
    _folder().mkdir(0o700, exist_ok=True)
    path = _path(port)
    path.unlink(missing_ok=True)
    with open(path, "x", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        try:
            file.write(token)
            file.flush()
            fcntl.flock(file, fcntl.LOCK_EX)
            yield path
        finally:
            path.unlink(missing_ok=True)


def read(port: int) -> str:
    """Returns the token, or "" if no `pdmesh up` of this user's has its bootstrap on that port."""
    with contextlib.suppress(OSError), _path(port).open() as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:  # The lock is held, so its `up` is still running.
            return file.read()
    return ""
