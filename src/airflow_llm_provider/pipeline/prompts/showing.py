"""Prompts and answers as a log or a terminal shows them."""

from __future__ import annotations

from airflow_llm_provider.types import Answer, Message


def show_prompt(prompt: str | list[Message]) -> str:
    messages = [{"role": "prompt", "content": prompt}] if isinstance(prompt, str) else prompt[-4:]
    return "\n".join(_labelled(str(message["role"]), _text(message.get("content")), 600) for message in messages)


def show_answer(answer: Answer) -> str:
    if answer.error:
        return _labelled("error", f"{answer.error.kind}: {answer.error.message}\n{answer.text or ''}", 2000)
    if vector := answer.vector:
        return _labelled("answer", f"{len(vector)} numbers, from {vector[0]:.4f}", 100)
    ending = f" [{answer.finish_reason}]" if answer.finish_reason not in ("stop", None) else ""
    return _labelled("answer", f"{answer.text or answer.tool_calls or ''}{ending}", 2000)


def _text(content: object) -> str:
    if isinstance(content, list):
        return " ".join(str(part.get("text", "[image]")) for part in content)
    return str(content or "")


def _labelled(label: str, text: str, limit: int) -> str:
    """Indented, and without control characters or Airflow's group marks, so that text stays text."""
    text = text if len(text) <= limit else f"{text[: limit // 2]} [...] {text[-limit // 2 :]}"
    lines = f"{label:>9}: {text}".replace("group::", "group: :").replace("##[", "## [").splitlines()
    return f"\n{'|':>10} ".join("".join(char if char.isprintable() else " " for char in line) for line in lines)
