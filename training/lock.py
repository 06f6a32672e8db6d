"""Keeps two processes from training in one folder, on one host or on several."""

import contextlib
import fcntl
import itertools
import os
import socket
import threading
import time
from collections.abc import Iterator
from pathlib import Path

from jaxmcts.training.files import writing

LOCK_FILE = "lock"
_BEAT_SECONDS, _BEATS_TO_WATCH = 1.0, 5


def _is_beating(path: Path) -> bool:
    """Whether another host is rewriting the file. Watching it needs no common clock."""
    first = path.read_bytes()
    if not first or first.split()[:1] == [socket.gethostname().encode()]:
        return False
    for _ in range(_BEATS_TO_WATCH):
        time.sleep(_BEAT_SECONDS)
        if path.read_bytes() != first:
            return True
    return False


@contextlib.contextmanager
def claimed(folder: Path) -> Iterator[None]:
    """Holds the folder's lock.

    NFS locks a file for all hosts, but some mounts of it, and of Lustre, lock it only for one. So
    the holder also writes its host's name and a rising number into the file, once a second.
    """
    path, released = folder / LOCK_FILE, threading.Event()
    with writing(path):
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)

    def beat(number: int) -> None:
        with contextlib.suppress(OSError):  # On a full disk, saving reports the error.
            os.pwrite(descriptor, f"{socket.gethostname()} {number}\n".encode(), 0)
            os.fsync(descriptor)

    def keep_beating() -> None:
        for number in itertools.count(1):
            if released.wait(_BEAT_SECONDS):
                return
            beat(number)

    with contextlib.ExitStack() as stack:
        stack.callback(os.close, descriptor)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            # The holder removes the file as it ends, which may be just after we opened it.
            is_taken = not os.path.samestat(os.fstat(descriptor), path.stat()) or _is_beating(path)
        except (BlockingIOError, FileNotFoundError):
            is_taken = True
        if is_taken:
            raise ValueError(f"another process is training in {folder}")
        stack.callback(path.unlink, missing_ok=True)
        os.ftruncate(descriptor, 0)
        beat(0)
        heart = threading.Thread(target=keep_beating, daemon=True)
        heart.start()
        stack.callback(heart.join)
        stack.callback(released.set)
        yield
