"""Starts an engine, and ends all of it when its task ends, however that happens.

The task runs this file by its path, in a POSIX session of its own, so no signal meant for the task reaches it. It uses
only the standard library: a task's child can't import Airflow. It reads one line of JSON on standard input:

``task``      the task's process id
``command``   and ``env``, to start the engine with
``folder``    a private folder to make, and to remove afterwards
``cleanup``   commands to run once the processes are gone, such as one that removes a container
``locks``     inherited file descriptors whose locks are held until all is gone

Anything more on standard input, its end, or the task's death stops the engine. The exit status is the engine's.
"""

from __future__ import annotations

import contextlib
import ctypes
import fcntl
import json
import os
import select
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import IO, Any

GRACE_SECONDS = 3.0
#: In the engine's environment, so that even a child that was never seen can be told from other people's processes.
MARK = "LLM_ENGINE_FOLDER"
_PR_SET_CHILD_SUBREAPER = 36

#: A process id with its start time, which together are never reused.
Identity = tuple[int, str]


def processes() -> dict[Identity, int]:
    """List every living process, with its parent's id."""
    found = {}
    if sys.platform == "linux":
        for name in filter(str.isdigit, os.listdir("/proc")):
            with contextlib.suppress(OSError, IndexError), open(f"/proc/{name}/stat", "rb") as file:
                stat = file.read().rpartition(b")")[2].decode().split()
                # A zombie with threads is still being torn down, and may hold GPU memory.
                if stat[0] not in "ZX" or int(stat[17]) > 1:
                    found[int(name), stat[19]] = int(stat[1])
    else:
        with subprocess.Popen(["ps", "-axo", "pid=,ppid=,stat=,lstart="], stdout=subprocess.PIPE, text=True) as ps:
            for pid, parent, state, started in (line.strip().split(None, 3) for line in ps.stdout or ()):
                if not state.startswith("Z") and int(pid) != ps.pid:
                    found[int(pid), started] = int(parent)
    return found


def family(known: set[Identity], root: int | None = None) -> set[Identity]:
    """Return those of the known processes that still live, and all that descend from them or from ``root``."""
    table = processes()
    members = known & table.keys()
    while True:
        parents = {root, *(pid for pid, _ in members)}
        children = {process for process, parent in table.items() if parent in parents} - members
        if not children:
            return members
        members |= children


def end_all(known: set[Identity], root: int | None, grace: float) -> None:
    """Send SIGTERM, and SIGKILL after the grace period, until no process is left."""
    deadline = time.monotonic() + grace
    asked: set[Identity] = set()
    while known := family(known, root):
        late = time.monotonic() >= deadline
        for pid, _ in known if late else known - asked:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.kill(pid, signal.SIGKILL if late else signal.SIGTERM)
        asked |= known
        time.sleep(0.05)


def clean_up(record: Path, cleanup: list[list[str]]) -> None:
    """Run the clean-up commands. If one fails the record stays, so that the next run tries again."""
    quiet: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        for command in cleanup:
            subprocess.run(command, check=True, timeout=60, **quiet)
        record.unlink()
    shutil.rmtree(record.with_suffix(""), ignore_errors=True)


def sweep(state: Path) -> int:
    """End what killed guardians left under ``state``, and return how many engines that was."""
    swept = 0
    for path in state.glob("*.record"):
        with contextlib.suppress(BlockingIOError, FileNotFoundError), path.open() as record:
            fcntl.flock(record, fcntl.LOCK_EX | fcntl.LOCK_NB)
            cleanup = json.loads(record.readline().strip("\0") or "[]")  # A power cut can leave it blank.
            known = {(int(pid), started.strip()) for pid, _, started in (line.partition(" ") for line in record)}
            end_all(known | marked(path.with_suffix("")), None, grace=0)
            clean_up(path, cleanup)
            swept += not path.exists()
    return swept


def marked(folder: Path) -> set[Identity]:
    """Find the processes that have inherited the mark of the engine with this folder."""
    mark = os.fsencode(f"{MARK}={folder}")
    found = set()
    for process in processes():
        with contextlib.suppress(OSError):
            if mark in Path(f"/proc/{process[0]}/environ").read_bytes().split(b"\0"):
                found.add(process)
    return found


def _open_record(folder: Path, cleanup: list[list[str]]) -> IO[str]:
    """Make the engine's record. It is locked while this guardian lives, and gets its name only once it is."""
    draft = folder.with_suffix(".draft")
    record = draft.open("w", buffering=1)
    fcntl.flock(record, fcntl.LOCK_EX)
    record.write(json.dumps(cleanup) + "\n")
    draft.rename(folder.with_suffix(".record"))
    return record


def _reap(engine: int) -> int | None:
    """Collect every child that has ended, orphans included, and return the engine's status if it is among them."""
    status = None
    with contextlib.suppress(ChildProcessError):
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            if ended[0] == engine:
                status = os.waitstatus_to_exitcode(ended[1])
    return status


def main() -> int:
    signals: list[int] = []
    for signum in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(signum, lambda number, _: signals.append(number))
    if sys.platform == "linux":  # Engines call setsid and lose their parents. Such orphans now come to us.
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    # Unbuffered, so that select sees whatever follows the line.
    given = json.loads(open(0, "rb", buffering=0, closefd=False).readline())  # noqa: SIM115
    folder = Path(given["folder"])
    record = _open_record(folder, given["cleanup"])
    known: set[Identity] = set()
    status = None
    try:
        folder.mkdir(mode=0o700)
        env = {**given["env"], MARK: str(folder)}
        engine = subprocess.Popen(given["command"], env=env, stdin=subprocess.DEVNULL, start_new_session=True)
        next_look = 0.0
        # A fork of the task can hold the pipe open, so the task itself is watched too.
        while (status := _reap(engine.pid)) is None and not signals and os.getppid() == given["task"]:
            if time.monotonic() >= next_look:
                next_look, living = time.monotonic() + 1, family(known, os.getpid())
                record.writelines(f"{pid} {started}\n" for pid, started in living - known)
                known = living
            if select.select([0], [], [], 0.05)[0]:
                break
    finally:
        end_all(known, os.getpid(), GRACE_SECONDS)
        # Only now, since reading the environment of any process that is stuck in a driver can block.
        end_all(marked(folder), None, grace=0)
        _reap(0)
        clean_up(folder.with_suffix(".record"), given["cleanup"])
        if os.getppid() != given["task"]:  # A fork of the dead task would otherwise keep them.
            for lock in given["locks"]:
                fcntl.flock(lock, fcntl.LOCK_UN)
    return 128 - status if status and status < 0 else status or 0


if __name__ == "__main__":
    sys.exit(main())
