"""Finds the deleted rows of an Iceberg table's data files. One file of deletes may serve many, and is read once."""

import functools
import threading
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from pyiceberg.avro.file import AvroFile
from pyiceberg.manifest import DATA_FILE_TYPE, MANIFEST_ENTRY_SCHEMAS, ManifestContent, ManifestEntryStatus
from pyiceberg.table import Table
from pyiceberg.table.puffin import PuffinFile
from pyiceberg.typedef import Record
from pyroaring import BitMap64

from airflow_llm_provider.errors import InvalidInput
from airflow_llm_provider.sources.files import explaining_damage
from airflow_llm_provider.sources.lake import deletion_vectors
from airflow_llm_provider.sources.lake.iceberg_catalog import storage_url
from airflow_llm_provider.storage import Storage

#: A deletion vector's data file, and its offset and length in the file that holds it.
_Place = tuple[str, int, int]


class Deletes:
    def __init__(self, storage: Storage, table: Table, snapshot: int) -> None:
        self._storage, self._table, self._snapshot = storage, table, snapshot
        self._by_data_file = functools.lru_cache(256)(self._read)
        self._lock = threading.Lock()

    def of(self, data_file: str, files: Iterable[tuple[str, bool]]) -> BitMap64:
        """Gather a data file's deleted rows from the files that may name it, and whether each holds vectors."""
        positions = BitMap64()
        for location, holds_vectors in files:
            with self._lock:
                positions |= self._by_data_file(location, holds_vectors).get(data_file, BitMap64())
        return positions

    def _read(self, location: str, holds_vectors: bool) -> dict[str, BitMap64]:
        found: dict[str, BitMap64] = defaultdict(BitMap64)
        with explaining_damage(url := storage_url(location)):
            if holds_vectors:
                data = self._storage.read(url)
                for data_file, offset, length in self._places.get(location) or _places_in_footer(data, url):
                    found[data_file] |= deletion_vectors.from_blob(data[offset : offset + length], url)
                return found
            with self._storage.open(url) as file:
                for batch in pq.ParquetFile(file).iter_batches(columns=["file_path", "pos"], use_threads=False):
                    groups = pa.table(batch).group_by("file_path", use_threads=False).aggregate([("pos", "list")])
                    for group in groups.to_pylist():
                        found[group["file_path"]].update(group["pos_list"])
        return found

    @functools.cached_property
    def _places(self) -> dict[str, list[_Place]]:
        """The manifests say where each vector is, so its file needs no footer. pyiceberg's scan leaves that out."""
        places = defaultdict(list)
        for file in self._delete_files():
            if file["referenced_data_file"] and file["content_offset"] is not None:
                place = (file["referenced_data_file"], file["content_offset"], file["content_size_in_bytes"])
                places[file["file_path"]].append(place)
        return places

    def _delete_files(self) -> Iterator[dict[str, Any]]:
        schema, snapshot = MANIFEST_ENTRY_SCHEMAS[3], self._table.snapshot_by_id(self._snapshot)
        names = [field.name for field in DATA_FILE_TYPE[3].fields]
        for manifest in snapshot.manifests(self._table.io) if snapshot else ():
            if manifest.content == ManifestContent.DELETES:
                with AvroFile[Record](self._table.io.new_input(manifest.manifest_path), schema) as entries:
                    for entry in entries:
                        if entry[0] != ManifestEntryStatus.DELETED:
                            yield {name: entry[len(schema) - 1][index] for index, name in enumerate(names)}


def _places_in_footer(data: bytes, url: str) -> list[_Place]:
    try:
        blobs = PuffinFile(data).footer.blobs
    except ValueError as error:
        raise InvalidInput(f"Can't find the deletion vectors in {url}: {error}. Read another snapshot.") from None
    return [(path, blob.offset, blob.length) for blob in blobs if (path := blob.properties.get("referenced-data-file"))]
