"""Drafts a plan from the previous plan, the job and one listing of the source. This writes nothing."""

import itertools
import logging
import uuid

import pyarrow as pa
from msgspec.structs import replace

from airflow_llm_provider.checkpoint.columns import ResultColumns
from airflow_llm_provider.checkpoint.counts import allowed_failures
from airflow_llm_provider.checkpoint.inventory import Inventory
from airflow_llm_provider.checkpoint.plan import READING_VERSION, Part, Plan, Provenance
from airflow_llm_provider.checkpoint.whole import require_whole
from airflow_llm_provider.errors import InvalidJob, NoRows, WouldMixResults
from airflow_llm_provider.modes.user_code import UNPROVEN, reads_unchanged
from airflow_llm_provider.planning import migration
from airflow_llm_provider.planning.fingerprint import engine_stamp, fingerprint, templates
from airflow_llm_provider.planning.identity import ModelIdentity
from airflow_llm_provider.planning.listing import Listing, list_shards, plan_shards
from airflow_llm_provider.planning.opened import OpenJob
from airflow_llm_provider.planning.planned import PlannedJob
from airflow_llm_provider.planning.reading import read_parts
from airflow_llm_provider.sources.columns import require_column
from airflow_llm_provider.threads import in_parallel
from airflow_llm_provider.types import Answer

log = logging.getLogger(__name__)


def take_inventory(opened: OpenJob) -> Inventory:
    """Find out what the destination holds, and refuse one that isn't this provider's alone."""
    inventory, url = Inventory(opened.destination), opened.destination.url
    plan = inventory.plan
    ours = {name for name, footer in inventory.footers.items() if footer or (plan and name in plan.parts)}
    visible = [name for name in inventory.files if not any(piece.startswith(("_", ".")) for piece in name.split("/"))]
    if strangers := [name for name in visible if name not in ours]:
        if tables := [name for name in strangers if name.lower().endswith(".parquet")]:
            raise WouldMixResults(
                f"{url} holds {tables[0]}, which this provider didn't write and will never delete. "
                "Readers would take it for results. Use a folder of its own as the destination."
            )
        log.warning("%s holds %s, which is no result. Some readers will stumble on it.", url, strangers[0])
    if opened.job.preview:  # It replaces the last preview, whatever that was.
        return Inventory(opened.destination, empty=True)
    if plan is None and ours and opened.job.overwrite is not True:
        raise WouldMixResults(
            f"{url} holds results, but not the _plan.json that says what made them. "
            "Set overwrite=True to replace them, or use another destination."
        )
    return inventory


def draft(opened: OpenJob, inventory: Inventory, model: ModelIdentity, served_as: str = "") -> PlannedJob | None:
    """Check one job, and draft its plan. Return None if it has no rows and is to be skipped.

    :param served_as: A remote model's new name, if it has changed since the destination's results were made.
    """
    job, old = opened.job, inventory.plan
    if old and old.pin and not inventory.is_finished and opened.source.stay_at(old.pin):
        log.info("%s isn't finished, so it stays at %s.", job.folder, old.pin)
    if opened.source.schema:  # Such a source may take hours to count its rows.
        _check_columns(opened, opened.source.schema, opened.source.schema)
    files, stamp = list_shards(opened, old), _engine_stamp(opened, inventory)
    previewed = {other.job.destination for other in opened.upstream if other.job.preview}
    urls = [*opened.source.files_read, *(file.url for file in files)]
    require_whole(opened.inputs, set(job.source_urls) - previewed, urls)
    if not served_as and (as_it_is := migration.finished_plan(opened, inventory, files, model, stamp)):
        return PlannedJob(**vars(opened), plan=as_it_is, pending=())
    found = plan_shards(opened, files, old)
    if (empty := not any(shard.rows for shard in found.shards)) and not _may_be_empty(opened, found):
        return None
    formerly = None if served_as else migration.formerly(old, model)
    served_as = served_as or (old.fingerprint.get("served_as", "") if old else "")
    entries = model.entries | ({"served_as": served_as} if served_as else {})
    carried = pa.schema([]) if empty else _check_columns(opened, found.seen, found.schema)
    plan = Plan(
        reading=READING_VERSION,
        id=(plan_id := uuid.uuid4().hex),
        fingerprint=old.fingerprint if empty and old else fingerprint(job, entries, carried),
        formerly=old.formerly if empty and old else formerly,
        revision=job.engine.revision,
        prompt=templates(job),
        occasion=plan_id if callable(job.prompt) or job.image_columns or job.preview else "",
        engine_stamp=stamp,
        columns=found.schema.serialize().to_pybytes(),
        wanted=found.wanted,
        shards=found.shards,
        next_number=found.next_number,
        pin=opened.source.pin,
        erased=old.erased if old and job.steps else {},
    )
    if not empty:
        plan = replace(plan, verified=_digests(opened, inventory, plan), outdated=_outdated(opened, inventory))
    pending = inventory.pending(plan)
    if pending and pending[0].name == next(iter(plan.parts)):
        _check_first_rows(opened, plan)
    return PlannedJob(
        **vars(opened),
        plan=plan,
        pending=pending,
        changes_parts=bool(pending or inventory.footers.keys() - plan.parts.keys()),
        replaces_answers=bool(pending) and not all(plan.accepts(saved.name, saved.provenance) for saved in inventory),
        strands_calls=_strands_calls(inventory, plan),
    )


def _strands_calls(inventory: Inventory, plan: Plan) -> bool:
    """Say whether a part that was under way has lost its shard. Only a saved result would say which rows it had."""
    if not (inventory.has_calls and (old := inventory.plan)):
        return False
    shards, made = {(shard.name, shard.stamp) for shard in plan.shards}, inventory.right_parts(old)
    under_way = (part.shard for name, part in old.parts.items() if name not in made)
    return any((shard.name, shard.stamp) not in shards for shard in under_way)


def _may_be_empty(opened: OpenJob, found: Listing) -> bool:
    """Do as ``if_empty`` says, and return whether the job goes on."""
    problem = opened.source.explain_no_rows(len(found.shards))
    if opened.job.if_empty == "fail":
        raise NoRows(f'{problem} If a night may be empty, set if_empty to "skip" or "succeed".')
    if opened.job.if_empty == "skip":
        log.info("%s Skipping, as if_empty says.", problem)
    return opened.job.if_empty == "succeed"


def _engine_stamp(opened: OpenJob, inventory: Inventory) -> str:
    """Make a new stamp if nothing was ever answered, since the cause may have been mended on a remote server."""
    current = engine_stamp(opened.job.engine)
    if inventory.paid and inventory.plan and inventory.plan.engine_stamp.startswith(current):
        return inventory.plan.engine_stamp
    return f"{current}-{uuid.uuid4().hex[:8]}"


def _check_columns(opened: OpenJob, seen: pa.Schema, read: pa.Schema) -> pa.Schema:
    """Return the columns to carry over. Names are checked against all that were seen, for the best suggestion."""
    for name in opened.job.keep_columns or ():
        require_column(name, seen, "keep_columns")
    mode = opened.mode(seen)
    mode.check_columns()
    return ResultColumns(opened.job, mode, read).carried


def _check_first_rows(opened: OpenJob, plan: Plan) -> None:
    job = opened.job
    first = next(read_parts(opened.source, plan, opened.mode(plan.schema), [next(iter(plan.parts.values()))]))
    errors = [row.error for row in first.rows if isinstance(row, Answer) and row.error]
    if len(errors) == len(first.rows) and len(errors) >= min(plan.rows, allowed_failures(job, plan.rows) + 1):
        raise InvalidJob(f"None of the first {len(first.table):,} rows makes a prompt. The first: {errors[0].message}")
    requests = (request for row in first.rows if not isinstance(row, Answer) for request in row.requests[:1])
    if job.samples > 1 and {request.deterministic for request in requests} == {True}:
        log.warning("With a temperature of 0, a row's %d samples will all be the same.", job.samples)


def _digests(opened: OpenJob, inventory: Inventory, plan: Plan) -> dict[str, str]:
    """Render those parts again whose results no stamp vouches for, so that they can be known by their digests."""
    old, digests, doubtful = inventory.plan, {}, dict[str, Part]()
    for saved in inventory:
        if (part := plan.parts.get(saved.name)) is None or saved.provenance.stamp == part.stamp:
            continue
        is_as_before = old and part.name in old.verified and old.parts[part.name].stamp == part.stamp
        if old and is_as_before and saved.provenance.stamp:
            digests[part.name] = old.verified[part.name]
        elif not old or old.sealed == plan.sealed or not old.accepts(saved.name, saved.provenance):
            doubtful[part.name] = part

    def render(parts: list[Part]) -> dict[str, str]:
        return {one.part.name: one.digest for one in read_parts(opened.source, plan, opened.mode(plan.schema), parts)}

    by_shard = (list(parts) for _, parts in itertools.groupby(doubtful.values(), lambda part: part.shard.number))
    for of_shard in in_parallel(render, by_shard, width=1 if callable(opened.job.prompt) else 4):
        digests |= of_shard
    return digests


def _outdated(opened: OpenJob, inventory: Inventory) -> frozenset[str]:
    """Name the stamps of the user's code in the destination that don't prove it to be the same as now."""
    has_schema = bool(opened.job.response_schema or opened.job.output_schema)

    def holds(made: Provenance) -> bool:
        if not made.plan:  # Formats 1 and 2 gave some schemas' values other types, so those parts are written again.
            return opened.code == "" and not has_schema
        is_same_code = made.code == opened.code and not made.code.startswith(UNPROVEN)
        return is_same_code and made.reads is not None and reads_unchanged(dict(made.reads))

    by_evidence = {saved.provenance.evidence: saved.provenance for saved in inventory}
    return frozenset(evidence for evidence, made in by_evidence.items() if not holds(made))
