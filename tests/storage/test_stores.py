"""What every store does. The real tests run these classes again on SeaweedFS, Azurite and a GCS emulator."""

import gc
import gzip
import io
import random
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from airflow_llm_provider.errors import NotFound, StorageError
from airflow_llm_provider.sources.files import FileSource
from airflow_llm_provider.sources.tables import read_table
from airflow_llm_provider.storage import Storage
from airflow_llm_provider.types import Login
from tests.support.stores import Store, fault_proxy, free_ports, moto_s3, s3_client

NOISE = random.Random(0).randbytes(5 << 20)


@pytest.fixture(scope="module")
def remote():
    with moto_s3() as store:
        yield store


@pytest.fixture(params=["local", "s3"])
def store(request, tmp_path):
    return Store(str(tmp_path), None) if request.param == "local" else request.getfixturevalue("remote")


class TestEveryStore:
    @pytest.fixture
    def storage(self, store):
        return Storage(store.login, patience=5)

    @pytest.fixture
    def folder(self, store):
        return f"{store.url}/{uuid.uuid4().hex}"

    def test_any_name_is_written_listed_read_and_deleted(self, storage, folder):
        names = ["a b", "a#b", "a?b=c", "a%20b", "100%", "at=12:00/x", "me@there", "naïve/日本語", "a+b", "a&b"]
        for name in names:
            storage.write(f"{folder}/{name}", name.encode())
        entries = storage.list(folder + "/")
        assert [entry.url for entry in entries] == sorted(f"{folder}/{name}" for name in names)
        for entry in entries:
            assert storage.stat(entry.url) == entry
            assert storage.read(entry.url).decode() == entry.url.removeprefix(folder + "/")
            storage.delete(entry.url)
        assert storage.list(folder) == []

    def test_a_listing_keeps_to_its_folder(self, storage, folder):
        for name in ("in/a", "in/deep/b", "in-old/c", "in.txt"):
            storage.write(f"{folder}/{name}", b"x")
        assert [entry.url for entry in storage.list(f"{folder}/in")] == [f"{folder}/in/a", f"{folder}/in/deep/b"]
        assert storage.stat(f"{folder}/in") is None
        assert storage.list(f"{folder}/in.txt") == []

    def test_a_missing_file_is_not_found(self, storage, folder):
        assert storage.stat(f"{folder}/x") is None
        storage.delete(f"{folder}/x")
        for read in (storage.read, storage.open):
            with pytest.raises(NotFound, match=folder):
                read(f"{folder}/x")

    @pytest.mark.parametrize("data", [b"", gzip.compress(b"text")], ids=["empty", "compressed"])
    def test_bytes_are_kept_as_they_are(self, storage, folder, data):
        storage.write(f"{folder}/x.gz", data)
        with storage.open(f"{folder}/x.gz", "rb") as file:
            assert file.read() == storage.read(f"{folder}/x.gz") == data

    def test_new_content_of_the_same_size_changes_the_stamp(self, storage, folder):
        stamps = set()
        for data in (b"one", b"two"):
            storage.write(f"{folder}/x", data)
            stamps.add(storage.stat(f"{folder}/x").stamp)
        assert len(stamps) == 2

    def test_a_reader_seeks(self, storage, folder):
        with storage.open(f"{folder}/x", "wb") as file:
            file.write(NOISE)
        with storage.open(f"{folder}/x", "rb") as file:
            assert file.seek(-10, io.SEEK_END) == len(NOISE) - 10
            assert file.read(100) == NOISE[-10:]
            for start, size in [(0, 3), (2_000_000, 200_000), (7, 4 << 20)]:
                file.seek(start)
                assert file.read(size) == NOISE[start : start + size]

    def test_a_writer_may_be_closed_by_its_wrapper(self, storage, folder):
        with storage.open(f"{folder}/x", "wb") as file, io.TextIOWrapper(file, "utf-8") as text:
            text.write("é")
        assert storage.read(f"{folder}/x") == "é".encode()

    def test_a_block_that_raises_writes_nothing(self, storage, folder):
        storage.write(f"{folder}/x", b"old")
        with pytest.raises(KeyError), storage.open(f"{folder}/x", "wb") as file:  # noqa: PT012
            file.write(NOISE)
            raise KeyError
        assert [storage.read(entry.url) for entry in storage.list(folder)] == [b"old"]

    def test_sixteen_threads_share_one_storage(self, storage, folder):
        def round_trip(number):
            storage.write(f"{folder}/{number}", b"%d" % number)
            return int(storage.read(f"{folder}/{number}"))

        with ThreadPoolExecutor(16) as pool:
            assert list(pool.map(round_trip, range(32))) == list(range(32))

    def test_writers_of_one_file_leave_one_whole_version(self, storage, folder):
        # SeaweedFS serves them in turn, after ever longer pauses. The fourth waits 8 s, and a ninth would time out.
        versions = [b"%d" % number * 100_000 for number in range(4)]
        with ThreadPoolExecutor(len(versions)) as pool:
            list(pool.map(lambda version: storage.write(f"{folder}/shared", version), versions))
        assert storage.read(f"{folder}/shared") in versions

    def test_tables_are_read_by_folder_glob_and_name(self, storage, folder):
        with storage.open(f"{folder}/day=1/a.parquet", "wb") as file:
            pq.write_table(pa.table({"text": ["a"]}), file)
        storage.write(f"{folder}/day=2/b.jsonl.gz", gzip.compress(b'{"text": "b"}\n'))
        assert read_table(FileSource(storage, [folder])).to_pydict() == {"text": ["a", "b"], "day": ["1", "2"]}
        assert read_table(FileSource(storage, [f"{folder}/day=*/*.gz"])).to_pydict() == {"text": ["b"], "day": ["2"]}
        assert read_table(FileSource(storage, [f"{folder}/day=1/a.parquet"])).to_pydict() == {"text": ["a"]}


def test_a_shard_replaced_since_the_listing_is_not_read(store):
    storage, url = Storage(store.login), f"{store.url}/replaced.csv"
    storage.write(url, b"a\n1\n")
    source = FileSource(storage, [url])
    (shard,) = source.shards()
    storage.write(url, b"a\n2\n")
    with pytest.raises(StorageError, match="changed"):
        list(source.read(shard, pa.schema([("a", pa.string())])))


class TestFaults:
    @pytest.fixture
    def proxy(self, remote):
        with fault_proxy(remote) as proxy:
            yield proxy

    @pytest.fixture
    def url(self, remote):
        url = f"{remote.url}/{uuid.uuid4().hex}/x"
        Storage(remote.login).write(url, b"old content")
        return url

    @pytest.mark.parametrize("fault", [429, "drop", "lose"])
    def test_every_call_outlasts_a_transient_fault(self, proxy, url, fault, caplog):
        storage = Storage(proxy.store.login, patience=60)

        def failing(call, *args):
            proxy.faults.append(fault)
            result = call(*args)
            assert not proxy.faults
            return result

        failing(storage.write, url, b"new")
        assert failing(storage.read, url) == b"new"
        assert failing(storage.list, url.removesuffix("/x")) == [failing(storage.stat, url)]
        with failing(storage.open, url) as file:
            assert failing(file.read) == b"new"
        failing(storage.delete, url)
        assert storage.stat(url) is None
        assert f"Can't write {url}, and will try again" in caplog.text

    def test_a_body_cut_short_is_fetched_again(self, proxy, url):
        storage = Storage(proxy.store.login, patience=60)
        with storage.open(url) as file:
            for read in (file.read, lambda: storage.read(url)):
                proxy.faults.append("cut")
                assert read() == b"old content"

    def test_an_outage_beyond_the_patience_fails_and_nothing_lands_later(self, proxy, url):
        storage = Storage(proxy.store.login, patience=0.3)
        proxy.always = 503
        with pytest.raises(StorageError, match=f"Can't write {url}.*throttling or failing"):
            storage.write(url, b"new")
        proxy.always = None
        gc.collect()
        assert storage.read(url) == b"old content"

    def test_an_outage_is_waited_out_once_for_all_calls_and_the_next_one_anew(self, proxy, url):
        storage = Storage(proxy.store.login, patience=1)
        proxy.always = 503
        for call in (storage.read, storage.list, storage.delete):
            proxy.requests.clear()
            with pytest.raises(StorageError):
                call(url)
        assert len(proxy.requests) == 1
        proxy.always = None
        storage.read(url)
        proxy.faults.append(503)
        assert storage.read(url) == b"old content"

    @pytest.mark.parametrize(("status", "advice"), [(403, "Check the credentials"), (507, "quota is full")])
    def test_lost_permission_and_a_full_store_fail_at_once(self, proxy, url, status, advice):
        storage = Storage(proxy.store.login)
        proxy.always = status
        for call in (lambda url: storage.write(url, b"x"), storage.read, storage.stat, storage.list, storage.delete):
            proxy.requests.clear()
            with pytest.raises(StorageError, match=advice):
                call(url)
            assert len(proxy.requests) == 1

    def test_giving_up_ends_the_wait_of_another_thread(self, proxy, url):
        storage = Storage(proxy.store.login, patience=10_000)
        proxy.always = 503
        threading.Timer(0.2, storage.give_up).start()
        with pytest.raises(StorageError):
            storage.read(url)

    def test_a_missing_bucket_is_no_empty_folder(self, remote):
        with pytest.raises(StorageError, match="name of the bucket") as caught:
            Storage(remote.login).list(f"{remote.url}-misspelt/in")
        assert not isinstance(caught.value, NotFound)


def test_an_endpoint_that_never_answered_gets_little_patience(remote):
    with pytest.raises(StorageError, match="Check the endpoint"):
        Storage(remote.at(*free_ports(1)).login, patience=10_000).list(remote.url)


def test_folder_markers_are_no_files(remote):
    for key in ("marked/", "marked/sub/", "marked/sub_$folder$", "marked/sub/x"):
        s3_client(remote.login).put_object(Bucket="lake", Key=key, Body=b"")
    assert [entry.url for entry in Storage(remote.login).list("s3a://lake/marked")] == ["s3://lake/marked/sub/x"]


def test_a_range_of_rows_costs_few_requests_and_bytes(remote):
    cells = [NOISE[start : start + 1000] for start in range(0, 5_000_000, 1000)]
    table = pa.table({"n": range(20_000), "a": cells * 4})
    with Storage(remote.login).open(f"{remote.url}/big/x.parquet", "wb") as file:
        pq.write_table(table, file, row_group_size=100)
    with fault_proxy(remote) as proxy:
        source = FileSource(Storage(proxy.store.login), [f"{remote.url}/big"])
        (shard,) = source.shards()
        batches = source.read(shard, table.schema, start=10_050, stop=13_000)
        assert pa.Table.from_batches(batches) == table[10_050:13_000]
    assert len(proxy.requests) <= 5
    assert proxy.bytes_sent < shard.size / 2


def test_a_role_is_assumed_and_renewed(remote):
    """Credentials that last 15 minutes are already due for renewal when they arrive."""
    with fault_proxy(remote) as proxy:
        extra = proxy.store.login.extra
        extra["role_arn"] = "arn:aws:iam::123456789012:role/batch"
        extra["assume_role_kwargs"] = {"DurationSeconds": 900}
        extra["service_config"] = {"sts": {"endpoint_url": extra["endpoint_url"]}}
        storage = Storage(proxy.store.login)
        storage.list(f"{remote.url}/role")
        storage.list(f"{remote.url}/role")
    tokens = [headers["X-Amz-Security-Token"] for method, _, headers in proxy.requests if method == "GET"]
    assert all(tokens)
    assert len(set(tokens)) == 2


def test_a_role_is_assumed_with_a_token_file(remote, tmp_path, monkeypatch):
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    (tmp_path / "token").write_text("a-web-identity")
    with fault_proxy(remote) as proxy:
        proxy.store.login.extra.update(
            role_arn="arn:aws:iam::123456789012:role/batch",
            assume_role_method="assume_role_with_web_identity",
            assume_role_with_web_identity_federation="file",
            assume_role_with_web_identity_token_file=str(tmp_path / "token"),
            service_config={"sts": {"endpoint_url": proxy.store.login.extra["endpoint_url"]}},
        )
        Storage(proxy.store.login).list(f"{remote.url}/role")
    (_, _, assuming), (_, _, listing) = proxy.requests
    assert "Authorization" not in assuming
    assert listing["X-Amz-Security-Token"]


def test_a_profile_gives_the_keys(remote, tmp_path, monkeypatch):
    (tmp_path / "credentials").write_text("[night]\naws_access_key_id = FROMPROFILE\naws_secret_access_key = s\n")
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "credentials"))
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    with fault_proxy(remote) as proxy:
        extra = {**proxy.store.login.extra, "profile_name": "night"}
        Storage(Login(conn_id="aws", conn_type="aws", extra=extra)).list(f"{remote.url}/profile")
    assert "Credential=FROMPROFILE/" in proxy.requests[0][2]["Authorization"]
