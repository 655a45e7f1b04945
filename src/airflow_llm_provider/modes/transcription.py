"""In ``transcription`` mode, the model writes down what is said in the column ``audio``."""

import functools
from collections.abc import Mapping
from typing import Any

import pyarrow as pa

from airflow_llm_provider.errors import InvalidJob
from airflow_llm_provider.modes.base import Mode, Prepared
from airflow_llm_provider.modes.prompts.reader import Row
from airflow_llm_provider.sources.batches import is_bytes
from airflow_llm_provider.sources.columns import find_column
from airflow_llm_provider.types import Answer, Request, RowError

_ADVICE = "To transcribe a folder of files, write source=Recordings(url)."


class Transcription(Mode):
    name = "transcription"
    sampling_options = Mode.sampling_options | {"language", "temperature"}

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        unused = ("prompt", "prompt_vars", "sampling_column", "truncate_column")
        if given := [name for name in unused if getattr(self.job, name)]:
            raise InvalidJob(f"{given[0]} would be ignored, since transcription mode sends only the column audio.")

    @property
    def answer_bytes(self) -> int:
        return 4096

    def check_columns(self) -> None:
        _ = self._column

    def rows(self, table: pa.Table) -> list[Row]:
        return [{"audio": audio} for audio in table[self._column].to_pylist()]

    def prepare(self, row: Row) -> list[Prepared] | list[Answer]:
        if not (audio := row["audio"]["bytes"] if isinstance(row["audio"], Mapping) else row["audio"]):
            return [Answer(error=RowError("invalid_input", "audio is empty."))] * self.job.samples
        return [Prepared((Request.transcription(audio, self.sampling),))] * self.job.samples

    @functools.cached_property
    def _column(self) -> str:
        if (name := find_column("audio", self.schema)) is None:
            raise InvalidJob(f"transcription mode sends the column audio, which the source lacks. {_ADVICE}")
        kind = self.schema.field(name).type
        if pa.types.is_struct(kind) and kind.get_field_index("bytes") >= 0:  # As Hugging Face datasets store it.
            kind = kind.field("bytes").type
        if not is_bytes(kind) or kind in (pa.string(), pa.large_string()):
            raise InvalidJob(f"The column {name!r} must hold the bytes of audio files, and it is {kind}. {_ADVICE}")
        return name
