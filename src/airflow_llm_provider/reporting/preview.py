"""Shows prompts and answers in a log or a terminal, for a preview and for ``airflow-llm check``."""

import logging

from airflow_llm_provider.modes.base import Prepared
from airflow_llm_provider.planning import PlannedJob
from airflow_llm_provider.types import Answer, Message, is_token_ids

log = logging.getLogger(__name__)

_PREVIEWED = 20


def show_preview(planned: PlannedJob) -> None:
    shown = []
    for rendered in planned.render(planned.plan.parts.values()):
        _, answers = planned.destination.read_answers(rendered.part.name) or (None, [])
        for number, (row, answer) in enumerate(zip(rendered.rows, answers, strict=False)):
            name = planned.plan.row_id(rendered.part, number)
            prompt = [] if isinstance(row, Answer) else [show_start(row)]
            shown.append("\n".join([f"--- {name}", *prompt, show_answer(answer)]))
        if len(shown) >= _PREVIEWED:
            break
    log.info("The first answers:\n%s", "\n".join(shown[:_PREVIEWED]))


def show_start(row: Prepared) -> str:
    """Show a row's first prompt or, if a steps function makes its prompts, the row that the function is given."""
    return show_prompt(row.requests[0].prompt) if row.requests else _labelled("row", repr(row.row), 600)


def show_prompt(prompt: str | list[Message]) -> str:
    return "\n".join(_labelled(label, text, 600) for label, text in prompt_texts(prompt))


def prompt_texts(prompt: str | list[Message]) -> list[tuple[str, str]]:
    """Return a prompt's last few messages, each as its role and its text."""
    prompt = f"token ids {prompt}" if is_token_ids(prompt) else prompt
    messages = [{"role": "prompt", "content": prompt}] if isinstance(prompt, str) else prompt[-4:]
    return [(str(message["role"]), _text(message.get("content"))) for message in messages]


def show_answer(answer: Answer) -> str:
    if answer.error:
        return _labelled("error", f"{answer.error.kind}: {answer.error.message}\n{answer.text or ''}", 2000)
    ending = f" [{answer.finish_reason}]" if answer.finish_reason not in ("stop", None) else ""
    return _labelled("answer", answer_text(answer) + ending, 2000)


def answer_text(answer: Answer) -> str:
    if vector := answer.vector:
        return f"{len(vector)} numbers, from {vector[0]:.4f}"
    if scores := [answer.score] if answer.score is not None else answer.scores:
        return " ".join([answer.text or "", *(f"{score:.4g}" for score in scores)]).strip()
    return str(answer.text or answer.tool_calls or "")


def shortened(text: str, limit: int) -> str:
    """Keep the start and the end of a long text."""
    return text if len(text) <= limit else f"{text[: limit // 2]} [...] {text[-limit // 2 :]}"


def _text(content: object) -> str:
    if isinstance(content, list):
        return " ".join(str(part.get("text", "[image]")) for part in content)
    return f"[{len(content):,} bytes]" if isinstance(content, bytes) else str(content or "")


def _labelled(label: str, text: str, limit: int) -> str:
    """Indent the text, and remove control characters and Airflow's group marks, so that it stays text."""
    lines = f"{label:>9}: {shortened(text, limit)}".replace("group::", "group: :").replace("##[", "## [").splitlines()
    return f"\n{'|':>10} ".join("".join(char if char.isprintable() else " " for char in line) for line in lines)
