"""A task's definition is all that decides what its scores mean, apart from its documents and the model."""

import ast
import dataclasses
import functools
import inspect
from pathlib import Path
from typing import Any

from lm_eval.api.task import ConfigurableTask

from airflow_llm_provider.evals.harness.tasks import HarnessTask, harness_errors, hash_of

#: These say only where the documents are, or what to call a task. The documents are compared one by one.
_INCIDENTAL = {"dataset_path", "dataset_kwargs", "task_alias", "tag", "metadata"}
#: A function here is known by what it makes, since each document is compared with its prompt and its target.
_MAKING_PROMPTS = {"doc_to_text", "doc_to_target", "doc_to_choice", "process_docs", "custom_dataset", "fewshot_config"}
_OPTIONS = {"limit", "apply_chat_template", "fewshot_as_multiturn", "system_instruction"}
_WITH_DOCSTRINGS = (ast.Module, ast.ClassDef, ast.FunctionDef, ast.AsyncFunctionDef)


def definition_of_task(task: HarnessTask) -> tuple[dict[str, str], set[str]]:
    """Return a hash for each setting, so that a message can name those that changed, and the settings with code."""
    settings: dict[str, dict[str, Any]] = {}
    for subtask in task.subtasks:
        own = {name: value for name, value in vars(subtask.config).items() if name not in _INCIDENTAL}
        own |= {"version": subtask.VERSION, "class": None if type(subtask) is ConfigurableTask else type(subtask)}
        for name, value in own.items():
            if value is not None:
                settings.setdefault(name, {})[subtask.task_name] = value
    found = {**settings, **task.options.model_dump(include=_OPTIONS, exclude_defaults=True)}
    if task.group:
        found["aggregate_metric_list"] = task.group.aggregate_metric_list
    with_code = set()

    def plain(setting: str, value: Any) -> Any:
        if dataclasses.is_dataclass(value) and not isinstance(value, type):
            return vars(value)
        with_code.add(setting)
        return "code" if setting in _MAKING_PROMPTS else _scoring_code(value)

    with harness_errors(f"describe {task.name}"):
        return {name: hash_of(value, functools.partial(plain, name)) for name, value in found.items()}, with_code


def _scoring_code(value: Any) -> list[Any]:
    """The baseline isn't scored again, so this code must do what it did. It may call anything else in its file."""
    code = getattr(value, "func", value)
    try:
        statements = _statements(Path(inspect.getfile(code)).read_bytes())
    except (TypeError, OSError):
        statements = ""
    name = getattr(code, "__qualname__", type(code).__qualname__)
    return [name, getattr(value, "args", None), getattr(value, "keywords", None), statements]


@functools.lru_cache(64)
def _statements(source: bytes) -> str:
    """Hash a file's syntax tree, which has neither comments nor layout, without its docstrings."""
    tree = ast.parse(source)
    for node in ast.walk(tree):
        if isinstance(node, _WITH_DOCSTRINGS) and ast.get_docstring(node) is not None:
            del node.body[0]
    return hash_of(ast.unparse(tree))
