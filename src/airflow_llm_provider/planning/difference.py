"""Shows one row whose stored result is no longer right, with what differs."""

import itertools
import operator
from typing import Any

from airflow_llm_provider.planning.planned import PlannedJob
from airflow_llm_provider.planning.reading import RenderedPart
from airflow_llm_provider.planning.replay import NewRequest, Replay
from airflow_llm_provider.types import Answer

_AROUND, _LONGEST = 60, 400


def describe_row(
    planned: PlannedJob, replay: Replay, rendered: RenderedPart, number: int, saved: Answer, now: Answer | NewRequest
) -> list[str]:
    """Return the lines that show the difference for one of a part's output rows."""
    row_id, (offset, sample) = planned.plan.row_id(rendered.part, number), divmod(number, planned.plan.samples)
    if isinstance(now, Answer):
        before, after = _result(saved), _result(now)
        if before == after:  # A pydantic model makes another value of the same text.
            before, after = str(saved.parsed), str(now.parsed)
        before, after = _around_difference(before, after)
        return [f"For example, the row {row_id} had the result {before}", f"and would now have {after}"]
    if now.request.mode == "once":
        return [f"For example, the row {row_id} would now make a call of llm.once that it hasn't made before."]
    values = list(replay.mode.rows(rendered.table.slice(offset, 1))[0].values())
    new = _text(now.request.prompt)
    earlier = [_text(prompt) for prompt in replay.earlier_prompts(now, saved, values, row_id, sample)]
    if not earlier:
        return [f"For example, the destination has no answer to what the row {row_id} asks now: {_shown(new)}"]
    before, after = _around_difference(max(earlier, key=lambda text: sum(_common_ends(text, new))), new)
    return [f"For example, the row {row_id} asked {before}", f"and would now ask {after}"]


def _result(answer: Answer) -> str:
    return f"{answer.error.kind}: {answer.error.message}" if answer.error else answer.text or str(answer.finish_reason)


def _text(prompt: Any) -> str:
    """Write a prompt as one text, without the bytes or the addresses of its files."""
    if isinstance(prompt, list) and all(isinstance(one, dict) for one in prompt):
        return "\n".join(_text(one.get("content") or one.get("text") or "[file]") for one in prompt)
    return str(prompt)


def _common_ends(one: str, other: str) -> tuple[int, int]:
    """Count the characters that two texts share at their start, and at their end."""
    start = sum(itertools.takewhile(bool, map(operator.eq, one, other)))
    return start, sum(itertools.takewhile(bool, map(operator.eq, reversed(one[start:]), reversed(other[start:]))))


def _around_difference(before: str, after: str) -> tuple[str, str]:
    start, end = (max(0, common - _AROUND) for common in _common_ends(before, after))

    def cut(text: str) -> str:
        return _shown("..." * bool(start) + text[start : len(text) - end] + "..." * bool(end))

    return cut(before), cut(after)


def _shown(text: str) -> str:
    """Quote a text so that it stays on its line, and isn't taken for one of Airflow's group marks."""
    half = _LONGEST // 2
    short = text if len(text) <= _LONGEST else f"{text[:half]} ... {text[-half:]}"
    return repr(short).replace("group::", "group: :").replace("##[", "## [")
