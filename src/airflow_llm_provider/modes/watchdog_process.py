"""The watchdog's process, which needs only the standard library. It reads signs of life, and ``faulthandler``'s dump.

Its arguments are the task's process id, this package's folder, and the folders of the libraries.
"""

import linecache
import os
import re
import select
import signal
import sys

ALIVE = b"\0"
#: A task that was only suspended gives a sign of life within this time of its dump.
GRACE_SECONDS = 1

_FRAME = re.compile(r'^  File "(.*)", line (\d+) in (.*)$', re.MULTILINE)


def explain(dump: str, package: str, installed: tuple[str, ...]) -> str:
    """Name the user's line in each thread that this package has called it from."""
    lines = []
    for thread in dump.split("\n\n"):
        frames = _FRAME.findall(thread.encode().decode("unicode_escape", "replace"))  # The innermost is the first.
        ours = [number for number, frame in enumerate(frames) if frame[0].startswith(package)]
        called = frames[: ours[-1]] if ours else frames
        if own := next((frame for frame in called if not frame[0].startswith((package, "<", *installed))), None):
            file, number, function = own
            lines.append(f"line {number} of {file}, in {function} (`{linecache.getline(file, int(number)).strip()}`)")
    where = f"It is at {', or '.join(list(dict.fromkeys(lines))[:5])}." if lines else f"Its threads are at:\n{dump}"
    return (
        "ERROR The task is being killed, and its engine with it: your code has held Python's global interpreter lock "
        f"for stall_timeout, as a regular expression that backtracks can. {where} Saved rows are kept. Mend the code, "
        "or raise stall_timeout if it is only slow."
    )


def main(task: int, package: str, installed: tuple[str, ...]) -> None:
    dump = b""
    while os.getppid() == task:
        if select.select([0], [], [], GRACE_SECONDS)[0]:
            if not (data := os.read(0, 1 << 16)):
                return
            dump = (dump + data).rpartition(ALIVE)[2]
        elif dump:
            try:
                print(explain(dump.decode(errors="replace"), package, installed), file=sys.stderr, flush=True)
            finally:
                os.kill(task, signal.SIGKILL)
            return


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2], tuple(sys.argv[3:]))
