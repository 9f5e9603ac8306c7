"""Replaces a file in one step, and clears away what a killed writer left."""

import errno
import os
import shutil
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from filelock import FileLock

# A draft is in a folder, since a writer may make files of its own. It is not hidden, and is locked while in use.
_PREFIX, _LOCK = "sfi-unfinished-", "lock"


def replace_file(path: str | os.PathLike[str], write: Callable[[Path], None]) -> None:
    """Replaces `path` with a draft that `write` fills. It follows links and keeps permissions. Errors name `path`."""
    target = Path(os.path.realpath(path))
    try:
        if target.is_dir():
            raise OSError(errno.EISDIR, os.strerror(errno.EISDIR))
        if os.path.lexists(target) and not target.is_file():
            raise OSError(errno.EINVAL, "Not a regular file")
        remove_unfinished(target)
        with tempfile.TemporaryDirectory(prefix=_PREFIX, dir=target.parent) as folder, FileLock(Path(folder, _LOCK)):
            write(draft := Path(folder, "draft"))
            with open(draft, "r+b") as file:
                os.fsync(file.fileno())
            with suppress(FileNotFoundError):
                shutil.copymode(target, draft)
            os.replace(draft, target)
    except OSError as error:
        raise OSError(error.errno, error.strerror or str(error), os.fspath(path)) from None


def remove_unfinished(beside: str | os.PathLike[str]) -> None:
    for lock in Path(os.path.realpath(beside)).parent.glob(f"{_PREFIX}*/{_LOCK}"):
        # With nothing else there, its writer may be about to take the lock.
        with suppress(OSError):  # it is held, or another user's
            if not lock.parent.is_symlink() and len(os.listdir(lock.parent)) > 1:
                with FileLock(lock, timeout=0):
                    pass
                shutil.rmtree(lock.parent)
