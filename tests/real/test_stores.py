"""The storage tests on SeaweedFS, Azurite and an emulator of Google Cloud Storage."""

import dataclasses
import datetime
import json
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import duckdb
import pandas
import polars
import pyarrow
import pytest
from azure.storage.blob import BlobServiceClient, generate_container_sas

from airflow_llm_provider.errors import StorageError
from airflow_llm_provider.models.signed import SignedModel
from airflow_llm_provider.models.stored import StoredModel
from airflow_llm_provider.sources import Delta, Iceberg
from airflow_llm_provider.storage import Storage
from airflow_llm_provider.types import Login
from tests.storage import test_stores as shared
from tests.support import stores
from tests.support.fake_engine import answer_to

TestEveryStore = shared.TestEveryStore
TestFaults = shared.TestFaults


@pytest.fixture(scope="module")
def starting(tmp_path_factory):
    """All three start at once, and the slowest is tested last."""
    servers = {"azure": stores.azurite, "gcs": stores.gcs_emulator, "s3": stores.seaweedfs}
    with ExitStack() as stack, ThreadPoolExecutor() as pool:
        yield {
            name: pool.submit(stack.enter_context, server(tmp_path_factory.mktemp(name)))
            for name, server in servers.items()
        }


@pytest.fixture(scope="module", params=["azure", "gcs", "s3"])
def remote(request, starting):
    return starting[request.param].result()


@pytest.fixture
def azure(starting):
    return starting["azure"].result()


@pytest.fixture
def store(remote):
    return remote


@pytest.mark.parametrize("kind", ["delta", "iceberg"])
@pytest.mark.parametrize("name", ["azure", "s3"])
def test_results_are_published_to_a_lake_with_its_connection(starting, tmp_path, monkeypatch, name, kind):
    from airflow_llm_provider.hooks import StorageHook
    from tests.support.tables import run_publish, write_results

    remote = starting[name].result()
    catalog = {"host": f"sqlite:///{tmp_path}/catalog.db", "extra": {"warehouse": f"{remote.url}/published"}}
    monkeypatch.setenv("AIRFLOW_CONN_CATALOG", json.dumps({"conn_type": "iceberg", **catalog}))
    monkeypatch.setenv("AIRFLOW_CONN_LAKE", remote.connection_json)
    to = Delta(f"{remote.url}/published/a b") if kind == "delta" else Iceberg("shop.labels", catalog_conn_id="catalog")
    for night, rows in enumerate([{"id": [1, 2], "label": ["a", "b"]}, {"id": [2, 3], "label": ["B", "c"]}]):
        results = write_results(tmp_path / str(night), rows)
        run_publish({"results": results, "to": to, "to_conn_id": "lake", "key": "id", "columns": ["label"]})
    found = pyarrow.Table.from_batches(StorageHook("lake").read_batches(to)).sort_by("id")
    assert found["label"].to_pylist() == ["a", "B", "c"]


@pytest.mark.parametrize("name", ["azure", "s3"])
def test_a_listing_goes_past_its_first_page(starting, name):
    remote = starting[name].result()
    storage = Storage(remote.login)
    urls = [f"{remote.url}/many/{number:04}" for number in range(1005)]
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda url: storage.write(url, b""), urls))
    assert [entry.url for entry in storage.list(f"{remote.url}/many")] == urls


@pytest.mark.parametrize("name", ["azure", "s3"])
def test_a_shard_replaced_since_the_listing_is_not_read(starting, name):
    shared.test_a_shard_replaced_since_the_listing_is_not_read(starting[name].result())


def test_gcs_is_asked_for_the_generation_that_was_listed(starting):
    """The emulator ignores the condition, so all that can be seen is that it is sent."""
    gcs = starting["gcs"].result()
    with stores.fault_proxy(gcs) as proxy:
        storage, url = Storage(proxy.store.login), f"{gcs.url}/pinned"
        storage.write(url, b"x")
        entry = storage.stat(url)
        with storage.open(url, entry=entry) as file:
            assert file.read() == b"x"
    assert f"ifGenerationMatch={entry.version}" in proxy.requests[-1][1]


def test_a_large_file_is_uploaded_in_parts(remote):
    storage = Storage(remote.login)
    storage.write(f"{remote.url}/large", shared.NOISE * 14)
    with storage.open(f"{remote.url}/large") as file:
        assert [file.read(len(shared.NOISE)) == shared.NOISE for _ in range(15)] == [True] * 14 + [False]


def signed_model(remote, folder, seconds=(60,)):
    """Return a model with one file, as the far side reads it, by URLs that last this long, one after another."""
    Storage(remote.login).write(f"{remote.url}/{folder}/a b+ü.bin", b"0123456789")
    stored, lives = StoredModel(f"{remote.url}/{folder}", remote.login), iter(seconds)
    sizes = stored.sizes(stored.version(None))
    return SignedModel(stored.url, sizes, lambda name: dataclasses.asdict(stored.sign(name, next(lives))))


def test_a_signed_url_gives_a_file_without_credentials(remote):
    assert signed_model(remote, "signed").read("a b+ü.bin", 0, 100) == b"0123456789"


@pytest.mark.parametrize("name", ["azure", "s3"])
def test_an_expired_url_is_signed_again_and_a_replaced_file_is_refused(starting, name):
    remote = starting[name].result()
    model = signed_model(remote, "expiring", seconds=(2, 60))
    assert model.read("a b+ü.bin", 2, 3) == b"234"
    time.sleep(3)
    assert model.read("a b+ü.bin", 8, 3) == b"89"
    Storage(remote.login).write(f"{remote.url}/expiring/a b+ü.bin", b"9876543210")
    with pytest.raises(StorageError, match="has changed since this run was planned"):
        model.read("a b+ü.bin", 0, 3)


def test_a_wrong_s3_key_is_refused(starting):
    s3 = starting["s3"].result()
    with pytest.raises(StorageError, match="Check the credentials"):
        Storage(dataclasses.replace(s3.login, password="wrong")).list(s3.url)


@pytest.fixture
def account(azure):
    return BlobServiceClient.from_connection_string(azure.login.extra["connection_string"])


def test_azure_takes_an_account_key(azure, account):
    key = account.credential.account_key
    for fields in ({"password": key}, {"extra": {"shared_access_key": key}}, {"extra": {"account_key": key}}):
        storage = Storage(Login(conn_id="azure", conn_type="wasb", host=account.url, login="tester", **fields))
        storage.write(f"{azure.url}/by-key", b"x")
        assert storage.read(f"{azure.url}/by-key") == b"x"


def test_a_read_only_sas_token_reads_and_stays_out_of_errors_and_logs(azure, account, caplog):
    caplog.set_level("INFO")
    expiry = datetime.datetime.now(datetime.UTC) + datetime.timedelta(hours=1)
    token = generate_container_sas("tester", "lake", account.credential.account_key, permission="rl", expiry=expiry)
    Storage(azure.login).write(f"{azure.url}/by-token", b"x")
    storage = Storage(Login(conn_id="azure", conn_type="wasb", host=account.url, extra={"sas_token": token}))
    assert storage.read(f"{azure.url}/by-token") == b"x"
    with pytest.raises(StorageError, match="Check the credentials") as caught:
        storage.write(f"{azure.url}/by-token", b"y")
    assert "sig=" not in str(caught.value) + caplog.text


def test_the_folders_of_a_hierarchical_namespace_are_no_files(azure, account):
    account.get_blob_client("lake", "tree/sub").upload_blob(b"", metadata={"hdi_isfolder": "true"})
    storage = Storage(azure.login)
    storage.write("abfss://lake@tester.dfs.core.windows.net/tree/sub/x", b"x")
    assert [entry.url for entry in storage.list(f"{azure.url}/tree")] == [f"{azure.url}/tree/sub/x"]
    assert storage.stat(f"{azure.url}/tree/sub") is None


def test_a_job_reads_writes_and_resumes_on_the_store_and_every_reader_takes_its_result(remote, bench):
    storage, folder = Storage(remote.login), f"{remote.url}/{bench.folder.name}"
    job = {"source": f"{folder}/in", "destination": f"{folder}/out", "source_conn_id": "c", "destination_conn_id": "c"}
    prompts = []
    for name, rows in (("a.parquet", 300), ("b.parquet", 20)):
        prompts += bench.write(rows, name)
        storage.write(f"{folder}/in/{name}", (bench.source / name).read_bytes())
        assert bench.run({"c": remote.login}, **job)["new_rows"] == rows
    assert bench.run({"c": remote.login}, **job)["new_rows"] == 0
    assert bench.fake.starts == 2

    for entry in storage.list(f"{folder}/out"):
        (copy := bench.destination / entry.url.removeprefix(f"{folder}/out/")).parent.mkdir(parents=True, exist_ok=True)
        copy.write_bytes(storage.read(entry.url))
    bench.assert_answered(prompts)
    parts = f"{bench.destination}/*.parquet"
    assert pandas.read_parquet(bench.destination)["prompt"].tolist() == prompts
    assert polars.read_parquet(parts)["prompt"].to_list() == prompts
    assert [prompt for (prompt,) in duckdb.sql(f"select prompt from '{parts}'").fetchall()] == prompts


def test_an_upload_may_take_longer_than_the_time_to_connect(starting):
    """Each takes over 7 s, and no store gets a second try."""

    def upload(name):
        store, data = starting[name].result(), shared.NOISE * 6
        with stores.fault_proxy(store) as proxy:
            proxy.bytes_a_second = 4e6
            Storage(proxy.store.login, patience=0).write(f"{store.url}/slow", data)
        return Storage(store.login).read(f"{store.url}/slow") == data

    with ThreadPoolExecutor() as pool:
        assert list(pool.map(upload, starting)) == [True] * 3


def test_delta_and_iceberg_tables_are_read_from_s3_with_the_sources_connection(starting, bench):
    # The oldest Airflow runs this file too, and has neither library.
    from deltalake import DeltaTable, write_deltalake

    from tests.support import lakes

    remote = starting["s3"].result()
    login, rows = remote.login, pyarrow.table({"prompt": ["a", "b", "c"], "day": ["1 %41"] * 3})
    endpoint, region = login.extra["endpoint_url"], "us-east-1"
    keys = {"access_key_id": login.login, "secret_access_key": login.password, "endpoint": endpoint, "region": region}
    options = {**keys, "allow_http": "true"}
    write_deltalake(f"{remote.url}/delta", rows, partition_by="day", storage_options=options)
    DeltaTable(f"{remote.url}/delta", storage_options=options).delete("prompt = 'b'")
    properties = {f"s3.{name.replace('_', '-')}": value for name, value in keys.items()}
    catalog = lakes.sql_catalog(bench.folder, warehouse=f"{remote.url}/iceberg", **properties)
    table = catalog.create_table("shop.reviews", rows.schema)
    table.update_spec().add_identity("day").commit()
    table.append(rows)
    lakes.delete_by_file(table, [1])

    logins = {"s3": login, "lake": Login(conn_id="lake", host=catalog.properties["uri"])}
    sources = [f"{remote.url}/delta", table.location(), Iceberg("shop.reviews", catalog_conn_id="lake")]
    jobs = [{"source": source, "destination": bench.folder / str(n)} for n, source in enumerate(sources)]
    for summary in bench.run(logins, jobs=jobs, source_conn_id="s3"):
        results = pandas.read_parquet(summary["destination"])[["prompt", "day", "llm_response"]]
        assert results.to_numpy().tolist() == [[prompt, "1 %41", answer_to(prompt)] for prompt in "ac"]
