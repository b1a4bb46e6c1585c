"""Folders and locks in a store that several users and processes write to."""

from __future__ import annotations

import os
import stat
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from trace_remote.errors import TraceError

if sys.platform != "win32":
    import fcntl


def make_folder(folder: Path, store: Path) -> None:
    """Make a folder inside a store, open to whoever may write to the store. Writing there reports any failure."""
    with suppress(OSError):
        store.mkdir(parents=True, exist_ok=True)
        mode = stat.S_IMODE(store.stat().st_mode)
        for part in folder.relative_to(store).parts:
            store /= part
            with suppress(FileExistsError):
                store.mkdir()
                if mode & (stat.S_IWGRP | stat.S_IWOTH):
                    store.chmod(mode)


def may_remove(path: Path) -> bool:
    """In a folder with the sticky bit, a file is its owner's to remove."""
    return (
        sys.platform == "win32" or not path.parent.stat().st_mode & stat.S_ISVTX or path.stat().st_uid == os.geteuid()
    )


@contextmanager
def taking_turns(path: Path) -> Iterator[None]:
    """Hold a lock on this file where that can be had. It only spares work, since every file is written whole."""
    with ExitStack() as stack:
        with suppress(OSError):
            try:
                descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
            except PermissionError:  # another user's, which can be locked for all that
                descriptor = os.open(path, os.O_RDONLY)
            stack.callback(os.close, descriptor)
            if sys.platform != "win32":
                fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield


def blame_missing_locks(path: Path) -> None:
    """After netCDF failed on this file, say so if the cause is a file system without locks. Its own errors don't."""
    if sys.platform == "win32" or os.environ.get("HDF5_USE_FILE_LOCKING") in ("FALSE", "0"):
        return
    with suppress(OSError), path.open("rb") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return
        except OSError as error:
            raise TraceError(
                f"The file system of {path} has no locks ({error.strerror}): set HDF5_USE_FILE_LOCKING=FALSE before "
                "Python starts. Results are safe without them."
            ) from error
