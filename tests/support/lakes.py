"""Marks rows as deleted in real tables, by the formats' specifications, since neither library can write that."""

import json
import uuid
import zlib
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
from pyiceberg import manifest
from pyiceberg.avro.file import AvroOutputFile
from pyiceberg.catalog.sql import SqlCatalog
from pyiceberg.table.snapshots import Operation, Snapshot, Summary
from pyiceberg.table.update import AddSnapshotUpdate, SetSnapshotRefUpdate
from pyroaring import BitMap64

Z85 = "0123456789abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ.-:+=^!/*?&<>()[]{}@%$#"


def z85(data):
    data += bytes(-len(data) % 4)
    numbers = (int.from_bytes(data[start : start + 4], "big") for start in range(0, len(data), 4))
    return "".join(Z85[number // 85**power % 85] for number in numbers for power in range(4, -1, -1))


def vector(positions):
    return (1681511377).to_bytes(4, "little") + BitMap64(positions).serialize()


def framed(data):
    return len(data).to_bytes(4, "big") + data + zlib.crc32(data).to_bytes(4, "big")


def delta_commit(folder, *actions):
    log = Path(folder, "_delta_log")
    (log / f"{len(list(log.glob('*.json'))):020}.json").write_text("\n".join(map(json.dumps, actions)))


def delta_actions(folder, kind):
    lines = Path(folder, "_delta_log", f"{0:020}.json").read_text().splitlines()
    return [action[kind] for action in map(json.loads, lines) if kind in action]


def delete_by_vector(folder, positions, *, inline=False):
    """Delete rows from the first data file of a Delta table."""
    add, data, name = delta_actions(folder, "add")[0], vector(positions), uuid.uuid4()
    about = {"storageType": "i", "pathOrInlineDv": z85(data), "sizeInBytes": len(data), "cardinality": len(positions)}
    if not inline:
        Path(folder, "ab").mkdir()
        Path(folder, "ab", f"deletion_vector_{name}.bin").write_bytes(b"\1" + framed(vector([0])) + framed(data))
        about |= {"storageType": "u", "pathOrInlineDv": "ab" + z85(name.bytes), "offset": 1 + len(framed(vector([0])))}
    remove = {"path": add["path"], "deletionTimestamp": 1, "dataChange": True}
    delta_commit(folder, {"remove": remove}, {"add": add | {"deletionVector": about}})


def sql_catalog(folder, **properties):
    catalog = SqlCatalog(
        "lake", **{"uri": f"sqlite:///{folder}/catalog.db", "warehouse": f"file://{folder}", **properties}
    )
    catalog.create_namespace("shop")
    return catalog


class _DeleteManifest(manifest.ManifestWriterV2):
    def content(self):
        return manifest.ManifestContent.DELETES

    def new_writer(self):
        """Only version 3 has the fields that say where a deletion vector is."""
        schema = self._with_partition(3)
        return AvroOutputFile(self._output_file, schema, "manifest_entry", schema, self._meta)


def delete_by_file(table, positions, kind="position"):
    """Delete rows from each data file of an Iceberg table, with one `position`, `puffin`, `bare` or `equality` file."""
    tasks, parent, number = list(table.scan().plan_files()), table.current_snapshot(), uuid.uuid4().int >> 66
    base, sequence = f"{table.location()}/metadata/{number}", parent.sequence_number + 1
    targets, blob, places = [task.file.file_path for task in tasks], framed(vector(positions)), [{}]
    with table.io.new_output(f"{base}.deletes").create() as file:
        if kind == "puffin":
            about = {"type": "deletion-vector-v1", "fields": [], "snapshot-id": -1, "sequence-number": -1}
            blobs = [
                about | {"offset": 4 + at * len(blob), "length": len(blob), "properties": {"referenced-data-file": to}}
                for at, to in enumerate(targets)
            ]
            footer = json.dumps({"blobs": blobs}).encode()
            file.write(b"PFA1" + blob * len(targets))
            file.write(b"PFA1" + footer + len(footer).to_bytes(4, "little") + bytes(4) + b"PFA1")
        elif kind == "bare":
            file.write(blob * len(targets))
            places = [
                {"referenced_data_file": target, "content_offset": at * len(blob), "content_size_in_bytes": len(blob)}
                for at, target in enumerate(targets)
            ]
        else:
            pairs = [{"file_path": target, "pos": position} for target in targets for position in positions]
            pq.write_table(pa.Table.from_pylist([*pairs, {"file_path": "other", "pos": 1}]), file)
    with _DeleteManifest(table.spec(), table.schema(), table.io.new_output(f"{base}.avro"), number, "null") as writer:
        for place in places:
            deletes = manifest.DataFile.from_args(
                3,
                content=manifest.DataFileContent(2 if kind == "equality" else 1),
                file_path=f"{base}.deletes",
                file_format=manifest.FileFormat("PUFFIN" if kind in ("puffin", "bare") else "PARQUET"),
                partition=tasks[0].file.partition,
                record_count=len(positions),
                file_size_in_bytes=len(table.io.new_input(f"{base}.deletes")),
                **place,
            )
            added = manifest.ManifestEntryStatus.ADDED
            writer.add_entry(manifest.ManifestEntry.from_args(status=added, snapshot_id=number, data_file=deletes))
    listing = table.io.new_output(f"{base}-list.avro")
    with manifest.write_manifest_list(2, listing, number, parent.snapshot_id, sequence, "null") as manifests:
        manifests.add_manifests([writer.to_manifest_file(), *parent.manifests(table.io)])
    snapshot = Snapshot(
        snapshot_id=number,
        parent_snapshot_id=parent.snapshot_id,
        sequence_number=sequence,
        manifest_list=listing.location,
        summary=Summary(Operation.DELETE),
        schema_id=table.schema().schema_id,
    )
    updates = (
        AddSnapshotUpdate(snapshot=snapshot),
        SetSnapshotRefUpdate(ref_name="main", type="branch", snapshot_id=number),
    )
    table.catalog.commit_table(table, (), updates)
    table.refresh()
