"""Temporary files that do not outlive their process for long, however it ends."""

import contextlib
import functools
import hashlib
import os
import re
import shutil
import signal
import socket
import threading
import time
import uuid
from collections.abc import Iterator
from pathlib import Path

_NAME = re.compile(r"\.[0-9a-f]{32}(?:-(?P<machine>[0-9a-f]{12})-(?P<pid>\d{1,9}))?\.partial(\..*)?")
_ABANDONED_S = 24 * 3600
_live: dict[Path, int] = {}  # With the process that owns each: a forked child inherits this.
_next_sweeps: dict[str, float] = {}


@functools.cache
def machine() -> str:
    """Names the space in which a process id means something. Containers, and even hosts, may share a host name."""
    marks = [socket.gethostname()]
    with contextlib.suppress(OSError):  # Linux alone has these.
        marks += [Path("/proc/sys/kernel/random/boot_id").read_text(), os.readlink("/proc/self/ns/pid")]
    return hashlib.sha256(repr(marks).encode()).hexdigest()[:12]


def is_alive(pid: int) -> bool:
    """Tells whether this machine runs such a process."""
    try:
        import psutil
    except ImportError:  # An install for reading only. What it leaves is removed by age.
        return True
    try:
        return bool(psutil.Process(pid).status() != psutil.STATUS_ZOMBIE)
    except psutil.Error as error:
        return not isinstance(error, psutil.NoSuchProcess)


@contextlib.contextmanager
def partial(folder: str, suffix: str = "") -> Iterator[Path]:
    """Yields a hidden, unused path in `folder`, for a file or a folder.

    It is removed when the block ends or SIGTERM arrives, and after `kill -9` by the next call for that folder.
    """
    _sweep(folder)
    path = Path(folder, f".{uuid.uuid4().hex}-{machine()}-{os.getpid()}.partial{suffix}")
    is_main = threading.current_thread() is threading.main_thread()
    handles = is_main and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL  # A program's own handler stays.
    _live[path] = os.getpid()
    if handles:
        signal.signal(signal.SIGTERM, _terminate)
    try:
        yield path
    finally:
        _remove(path)
        del _live[path]
        if handles and signal.getsignal(signal.SIGTERM) is _terminate:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)


def _terminate(number: int, _: object) -> None:
    for path, owner in list(_live.items()):
        if owner == os.getpid():
            _remove(path)
    signal.signal(number, signal.SIG_DFL)
    signal.raise_signal(number)
    os._exit(128 + number)  # The first process of a container does not die of a signal.


def _sweep(folder: str) -> None:
    """Removes what dead processes left. Of another machine's process, only a day's silence tells that."""
    start = time.monotonic()
    if start < _next_sweeps.get(folder, 0):
        return
    with contextlib.suppress(OSError):
        for match in [_NAME.fullmatch(name) for name in os.listdir(folder) if ".partial" in name]:
            if not match or (path := Path(folder, match[0])) in _live:
                continue
            is_dead = match["machine"] == machine() and not is_alive(int(match["pid"]))
            with contextlib.suppress(OSError):
                if is_dead or time.time() - path.lstat().st_mtime > _ABANDONED_S:
                    _remove(path)
    _next_sweeps[folder] = start + min(50 * (time.monotonic() - start), 1)  # A build's folder has thousands of files.


def _remove(path: Path) -> None:
    if os.path.isdir(path):
        shutil.rmtree(path, ignore_errors=True)
    else:
        with contextlib.suppress(OSError):
            os.remove(path)
