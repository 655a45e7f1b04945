"""Reads a prompt, and any sampling of its own, from each input row."""

from __future__ import annotations

from typing import Any

import pyarrow as pa

from airflow_llm_provider.errors import InvalidJob, RowFailed
from airflow_llm_provider.modes.json_schema import within_64_bits
from airflow_llm_provider.modes.options import ModeOptions
from airflow_llm_provider.modes.prompts.batch_file import is_batch_file, read_request
from airflow_llm_provider.modes.prompts.conversations import (
    as_conversation,
    as_mapping,
    as_message,
    from_json,
    sendable,
)
from airflow_llm_provider.modes.prompts.template import Template, mentioned
from airflow_llm_provider.modes.reads import is_listening, noting_reads
from airflow_llm_provider.modes.watchdog import CodeWatch
from airflow_llm_provider.sources.as_written import AS_WRITTEN, for_function, typed_columns, unpack
from airflow_llm_provider.sources.batch_file import BATCH_FILE_COLUMNS
from airflow_llm_provider.sources.columns import find_column, folded, only_columns, require_column
from airflow_llm_provider.sources.roles import AUDIO, IMAGE, PROBLEM, brings
from airflow_llm_provider.sources.schemas import without_nulls

Row = dict[str, Any]

_UNREADABLE = "\0unreadable"


def columns_read(job: ModeOptions) -> set[str] | None:
    """Return the folded names of the columns that the job's prompts may use, or None if they may use any."""
    return None if job.function else _in_arguments(job) | (set() if job.prompt else BATCH_FILE_COLUMNS)


def columns_named(job: ModeOptions) -> set[str]:
    """Return the columns that the job's arguments name. A function names none."""
    return {*_in_arguments(job), *(getattr(job, "keep_columns", None) or ())} - job.prompt_vars.keys()


def _in_arguments(job: ModeOptions) -> set[str]:
    names = set() if job.prompt or job.steps else {"audio"} if job.mode == "transcription" else {"prompt", "messages"}
    names |= {*mentioned(job.prompt if isinstance(job.prompt, str) else ""), *mentioned(job.system or "")}
    names |= mentioned(job.query or "")
    others = (*job.image_columns, job.sampling_column, job.choices_column, job.truncate_column)
    return {folded(name) for name in (*names, *others) if name}


def _check_readable(row: Row) -> None:
    if _UNREADABLE in row:
        raise RowFailed("invalid_input", row[_UNREADABLE])


class PromptReader:
    """Making one checks the job against the source's columns."""

    def __init__(self, job: ModeOptions, schema: pa.Schema) -> None:
        self._job, self._schema = job, pa.schema(field for field in typed_columns(schema) if field != PROBLEM)
        variables = job.prompt_vars
        self.system = Template(job.system, schema, variables, "system message") if job.system else None
        self.query = Template(job.query, schema, variables, "query") if job.query else None
        self._template = Template(job.prompt, schema, variables, "prompt") if isinstance(job.prompt, str) else None
        self.image_columns = [require_column(name, self._schema, "image_columns") for name in job.image_columns]
        self._brings_image = brings(schema, IMAGE)
        if self._brings_image and IMAGE.name not in self.image_columns:
            self.image_columns.append(IMAGE.name)
        self._check_media(schema)
        self._sampling_column = self._column("sampling_column")
        self.choices_column = self._column("choices_column")
        self.truncate_column = self._column("truncate_column")
        self._from_batch_file = is_batch_file(job, schema)
        self._prompt_column = self._find_prompt_column()
        self._read = only_columns(self._schema, columns_read(job)).names
        self._as_written = AS_WRITTEN in schema.names
        self._check_use()

    def rows(self, table: pa.Table) -> list[Row]:
        table = table.select([*self._read, AS_WRITTEN] if self._as_written else self._read)
        try:
            return list(map(unpack, table.to_pylist()) if self._as_written else table.to_pylist())
        except (OverflowError, ValueError) as error:  # Such as a date in the year 0.
            if len(table) == 1:
                return [{_UNREADABLE: f"The row holds a value that Python can't: {error}"}]
            return self.rows(table[: len(table) // 2]) + self.rows(table[len(table) // 2 :])

    def read(self, row: Row, row_id: str | None) -> tuple[object, dict[str, Any]]:
        """Return the row's prompt, which is None for a row to skip, and the row's own sampling."""
        _check_readable(row)
        prompt, sampling = read_request(self._job, row) if self._from_batch_file else (self._prompt(row, row_id), {})
        if prompt is not None and self._sampling_column and (own := row[self._sampling_column]):
            sampling |= as_mapping(own if isinstance(own, str) else without_nulls(own), self._sampling_column)
        prompt = sendable(prompt)
        if isinstance(prompt, list | tuple):
            prompt = list(map(as_message, prompt))
        if isinstance(prompt, str) and (not prompt or prompt.isspace()) and not self.image_columns:
            raise RowFailed("invalid_input", "The prompt is empty.")
        return prompt, sampling and sendable(within_64_bits(sampling))

    def images(self, row: Row) -> list[Any]:
        """Return the values of the row's image columns. A document that has no picture must be sent as its text."""
        if not self._brings_image or row.get(IMAGE.name):
            return [row[column] for column in self.image_columns]
        if self._template and "text" not in self._template.columns:
            raise RowFailed("invalid_input", "This file has text and no image, but the prompt doesn't use ${text}.")
        return []

    def for_function(self, row: Row) -> Row:
        """Return the row as a user's function is given it."""
        _check_readable(row)
        return for_function(row, self._schema)

    def _prompt(self, row: Row, row_id: str | None) -> object:
        if callable(function := self._job.prompt):
            own = for_function(row, self._schema)
            with CodeWatch("The prompt function", self._job.stall_timeout, row_id), noting_reads(is_listening()):
                try:
                    return function(own)
                except (Exception, SystemExit) as error:
                    said = f"The prompt function raised {error!r}".encode(errors="replace").decode()
                    raise RowFailed("invalid_input", said) from error
        if column := self._prompt_column:
            if (value := row[column]) is None:
                raise RowFailed("invalid_input", f"{column} is null.")
            if folded(column) == "messages" and isinstance(value, str):
                return from_json(value, list, column)
            return str(value) if isinstance(value, int | float) and value == value else value
        assert self._template
        chat = self._job.mode == "chat"
        whole = self._template.only_value(row, chat=chat)
        if whole is not None and (turns := as_conversation(whole, chat=chat)) is not None:
            return turns
        if self._template.is_blank(row) and not self.image_columns:
            raise RowFailed("invalid_input", f"{', '.join(sorted(self._template.columns))} is empty.")
        return self._template.render(row)

    def _check_media(self, schema: pa.Schema) -> None:
        job = self._job
        if self._brings_image and not (job.mode == "chat" and "image_columns" in job.engine.features):
            raise InvalidJob(f"{job.engine.name} can't be sent images in {job.mode} mode. Leave images=True out.")
        if brings(schema, AUDIO) and not job.function:
            raise InvalidJob(f'The recordings would not be sent in {job.mode} mode. Set mode="transcription".')

    def _column(self, argument: str) -> str | None:
        name = getattr(self._job, argument)
        return require_column(name, self._schema, argument) if name else None

    def _find_prompt_column(self) -> str | None:
        """Return the column that is the prompt as it stands, if one is."""
        if self._job.prompt is not None or self._from_batch_file:
            return None
        found = [match for name in ("prompt", "messages") if (match := find_column(name, self._schema))]
        if len(found) == 1:
            return found[0]
        if found:
            raise InvalidJob('The source has both prompt and messages. Choose: prompt="${prompt}" or "${messages}".')
        raise InvalidJob(
            "The job has no prompt, and the source has no column named prompt or messages. Write one, such as "
            f'prompt="Summarise: ${{text}}". The columns are: {", ".join(self._schema.names[:50])}.'
        )

    def _check_use(self) -> None:
        if callable(self._job.prompt):
            return
        templates = [template for template in (self._template, self.system, self.query) if template]
        used = {self._prompt_column, *self.image_columns}.union(*(template.columns for template in templates)) - {None}
        if self._template and not used and not self.choices_column:
            example = next(iter(self._schema.names), "text")
            raise InvalidJob(
                f"The prompt names no column, so every row would get the same text. Write ${{{example}}}: "
                f"{{{example}}}, {{{{ {example} }}}} and ${example} are plain text."
            )
        if self.truncate_column and self.truncate_column not in used:
            raise InvalidJob(f"truncate_column is {self.truncate_column!r}, which the prompt doesn't use.")
