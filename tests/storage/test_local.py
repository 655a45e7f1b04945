import os
import subprocess
import sys

import pytest

from airflow_llm_provider.errors import InvalidJob, StorageError
from airflow_llm_provider.storage import Storage, join, normalise


def python(code, *args):
    prelude = "import os, sys; from airflow_llm_provider.storage import Storage; storage = Storage()\n"
    return subprocess.run([sys.executable, "-c", prelude + code, *args], capture_output=True, text=True).stderr


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ("S3A://lake/in/", "s3://lake/in"),
        ("s3://lake/", "s3://lake"),
        ("gcs://lake/a b#c?d%20@e:f", "gs://lake/a b#c?d%20@e:f"),
        ("wasbs://box@shop.blob.core.windows.net/in/", "azure://box@shop/in"),
        ("file:///data/a%20b/", "/data/a b"),
        ("/data/./a%20b//c/", "/data/a%20b/c"),
        ("~/in", os.path.expanduser("~/in")),
        ("at=12:00/in", os.path.abspath("at=12:00/in")),
    ],
)
def test_a_place_has_one_spelling(given, expected):
    assert normalise(given) == normalise(expected) == expected


def test_join_puts_one_slash_between_names():
    assert [join("s3://lake/", "a", "b"), join("/", "a"), join("/a", "")] == ["s3://lake/a/b", "/a", "/a"]


@pytest.mark.parametrize(
    "url",
    [
        "s3://id:SECRET@lake/in",
        "s3://id:SECRET/more@lake/in",
        "s3://lake/in?X-Amz-Signature=SECRET",
        "azure://box/in?sv=1&sig=SECRET",
        "ftp://me:SECRET@host/in",
        "s3:/lake/in",
        "s3:///in",
        "file://data/in",
        "",
    ],
)
def test_a_bad_url_is_refused_without_its_secret(url):
    with pytest.raises(InvalidJob) as caught:
        Storage().check(url)
    assert "SECRET" not in str(caught.value)


def test_links_are_followed_but_not_in_circles(tmp_path):
    storage = Storage()
    storage.write(f"{tmp_path}/elsewhere/x", b"x")
    (tmp_path / "in").mkdir()
    for name, target in {"folder": "../elsewhere", "file": "../elsewhere/x", "loop": "."}.items():
        (tmp_path / "in" / name).symlink_to(target)
    assert [entry.url for entry in storage.list(f"{tmp_path}/in")] == [f"{tmp_path}/in/file", f"{tmp_path}/in/folder/x"]
    (tmp_path / "in/broken").symlink_to("gone")
    assert len(list(storage.scan(f"{tmp_path}/in", enter=lambda name: name != "broken"))) == 2
    with pytest.raises(InvalidJob, match="broken is a link to something that doesn't exist"):
        storage.list(f"{tmp_path}/in")


def test_a_file_that_vanishes_during_a_listing_is_skipped(tmp_path):
    for name in "abc":
        (tmp_path / name).touch()
    listing = Storage().scan(str(tmp_path))
    next(listing)
    for name in "abc":
        (tmp_path / name).unlink()
    assert list(listing) == []


def test_a_reader_keeps_the_version_that_it_opened(tmp_path):
    storage, path = Storage(), str(tmp_path / "x")
    storage.write(path, b"old")
    with storage.open(path) as file:
        storage.write(path, b"newer")
        assert file.read() == b"old"


def test_a_full_disk_fails_with_the_cause_and_keeps_the_old_file(tmp_path):
    (tmp_path / "x").write_bytes(b"old")
    limit = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))\n"
    assert "disk or quota is full" in python(limit + "storage.write(sys.argv[1], bytes(1000))", tmp_path / "x")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"old"]


@pytest.mark.parametrize("call", ["list(path)", "stat(path + '/x')", "write(path + '/x', b'')"])
def test_a_permission_error_is_never_taken_for_an_empty_folder(tmp_path, call):
    tmp_path.chmod(0)
    # Root may do anything, so the child stops being root.
    error = python(f"path = sys.argv[1]; os.getuid() or os.setuid(65534); storage.{call}", tmp_path)
    tmp_path.chmod(0o700)
    assert "StorageError" in error
    assert "Permission denied" in error


def test_a_file_in_the_way_of_a_folder_is_named(tmp_path):
    (tmp_path / "out").touch()
    with pytest.raises(StorageError, match=r"Can't write .*out/x"):
        Storage().write(f"{tmp_path}/out/x", b"")


@pytest.mark.parametrize(
    ("module", "url", "extra"), [("boto3", "s3://b", "s3"), ("google", "gs://b", "gcs"), ("azure", "az://b", "azure")]
)
def test_a_missing_sdk_names_its_extra(module, url, extra):
    assert f"airflow-llm-provider[{extra}]" in python(f"sys.modules[{module!r}] = None; storage.check({url!r})")
