"""Copies an engine's output to the task's log, and keeps the end of it to explain a failure."""

import logging
import re
import time
from collections import deque
from collections.abc import Iterable

log = logging.getLogger("airflow_llm_provider.engine")

_LINE_LIMIT = 4000
_BURST, _LINES_A_SECOND = 2000, 20
# A progress bar is redrawn ten times a second. Other output that follows it on its line must be kept.
_UNFINISHED_BAR, _BAR_SECONDS = re.compile(r"\b\d\d?%[^[]{,100}\[[^[]{,100}(it/s|s/it|B/s)\]$"), 10
_COLOURS = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")
# An access log's line for each row would bury everything else.
_ROUTINE = re.compile(r'HTTP/1\.1" 200( OK)?$')
_HINTS = {
    r"could not select device driver|nvidia-container-cli|failed to discover GPU vendor": (
        "Docker can't pass GPUs in. Install the NVIDIA Container Toolkit on the host, and restart the daemon."
    ),
    r"FATAL tini.*exec \S+ failed|executable file not found|container process.*no such file": (
        "The image lacks that program. Use an image that has the engine, or name it in the runtime's command."
    ),
    r"out of memory|OutOfMemory|RESOURCE_EXHAUSTED|available KV cache memory|No available memory"
    r"|Free memory on device": (
        "It ran out of memory. Shorten the context (max_model_len), raise tensor_parallel, use a quantised model, "
        "or see what else holds the device."
    ),
    r"gated repo|GatedRepo|Access to model \S+ is restricted": (
        "The model is gated. Accept its licence on the Hub, and give a token through hf_conn_id or HF_TOKEN."
    ),
    r"RepositoryNotFound|RevisionNotFound|Repository Not Found|not a valid model identifier|Invalid repository ID"
    r"|couldn't connect to 'https://huggingface": (
        "The model wasn't found. Check its name and revision. A private one needs hf_conn_id or HF_TOKEN."
    ),
    r"address already in use|EADDRINUSE|port is already allocated": (
        "A port that it needs is taken. Run the task again, or stop what holds it."
    ),
    r"ModuleNotFoundError|No module named|command not found": (
        "Its installation lacks something. Install the engine in the runtime's venv or image."
    ),
    r"unrecognized arguments|No such option|unexpected argument": (
        "It doesn't know one of its flags. Check args against the engine's version."
    ),
    r"must be divisible by|is not divisible by": (
        "The model can't be split that many ways. Give tensor_parallel a number that divides its attention heads."
    ),
    r"invalid literal for int\(\).*'(MIG|GPU)-": (
        "It can't take a device's UUID. Upgrade it, or use runtime=Docker(), which shows it that device alone."
    ),
    r"greater than max_lora_rank": "An adapter's rank is above the limit. Give the engine max_lora_rank.",
    r"No space left on device": "The disk or /dev/shm is full. Free some, or raise the runtime's shm_size.",
}


class EngineLog:
    def __init__(self, name: str, secrets: Iterable[str | None]) -> None:
        #: Once we have told an engine to stop, its tracebacks would only look like the cause of something.
        self.muted = False
        self._name = name
        self._secrets = [secret for secret in secrets if secret]
        # The cause often stands far above the last traceback.
        self._recent: deque[str] = deque(maxlen=500)
        self._allowance, self._last, self._dropped = float(_BURST), time.monotonic(), 0
        self._next_bar = 0.0

    def add(self, raw: str) -> None:
        """Take one line. A flood is thinned, so that neither the engine nor the task waits for the log."""
        for secret in self._secrets:
            raw = raw.replace(secret, "***")
        if not (line := _COLOURS.sub("", raw[:_LINE_LIMIT]).rstrip()) or _ROUTINE.search(line):
            return
        now = time.monotonic()
        if _UNFINISHED_BAR.search(line):
            if now < self._next_bar:
                return
            self._next_bar = now + _BAR_SECONDS
        self._recent.append(line)
        if self.muted:
            return
        self._allowance, self._last = min(_BURST, self._allowance + (now - self._last) * _LINES_A_SECOND), now
        if self._allowance < 1:
            self._dropped += 1
            return
        log.info("[%s] %s%s", self._name, f"({self._dropped} lines left out) " if self._dropped else "", line)
        self._allowance, self._dropped = self._allowance - 1, 0

    def tail(self) -> str:
        lines = list(self._recent)
        shown = "\n".join(f"  | {line[:400]}" for line in lines[-20:])
        words = f"Its last log lines:\n{shown}" if lines else "It logged nothing."
        for pattern, hint in _HINTS.items():
            if cause := next((line for line in reversed(lines) if re.search(pattern, line, re.IGNORECASE)), None):
                earlier = "" if cause in lines[-20:] else f"\nEarlier:\n  | {cause[:400]}"
                return f"{words}{earlier}\nHint: {hint}"
        return words
