"""Has pyiceberg write its files through our storage, with the user's Connection and our retries."""

import io
from typing import Any

from pyiceberg.io import InputFile, OutputFile

from airflow_llm_provider.sources.lake.iceberg_catalog import StorageIO, storage_url


class WritingIO(StorageIO):
    def new_output(self, location: str) -> OutputFile:
        return _NewFile(location, self)

    def delete(self, location: str | InputFile | OutputFile) -> None:
        self.storage.delete(storage_url(location if isinstance(location, str) else location.location))


class _NewFile(OutputFile):
    def __init__(self, location: str, files: WritingIO) -> None:
        super().__init__(location)
        self._files = files

    def __len__(self) -> int:
        return len(self.to_input_file())

    def exists(self) -> bool:
        return self.to_input_file().exists()

    def to_input_file(self) -> InputFile:
        return self._files.new_input(self.location)

    def create(self, overwrite: bool = False) -> Any:
        """Each of a table's files has a name of its own, so none is there to be overwritten."""
        return _Upload(self._files, storage_url(self.location))


class _Upload(io.BytesIO):
    """It is stored when its ``with`` block ends well, or when it is closed."""

    def __init__(self, files: WritingIO, url: str) -> None:
        super().__init__()
        self._files, self._url = files, url

    def close(self) -> None:
        if not self.closed:
            data = self.getvalue()
            super().close()
            self._files.storage.write(self._url, data)

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        if error:
            super().close()
        self.close()
