"""The flags of the command line that no run needs."""

import importlib.metadata

from tests.support.stores import moto_s3


def test_the_version_is_the_packages(bench):
    assert importlib.metadata.version("airflow-llm-provider") in bench.cli("--version").stdout


def test_status_reaches_a_destination_with_a_connection(bench, monkeypatch):
    bench.write(3)
    with moto_s3() as store:
        bench.run({"lake": store.login}, destination=f"{store.url}/out", destination_conn_id="lake")
        monkeypatch.setenv("AIRFLOW_CONN_LAKE", store.connection_json)
        assert " 3 of 3 " in bench.cli("status", f"{store.url}/out", "--conn-id", "lake").stdout
