"""Connections outside a task."""

import json


def test_the_command_line_reads_a_connection_from_the_environment(bench, monkeypatch):
    prompts = bench.write(2)
    monkeypatch.setenv("AIRFLOW_CONN_HUB", json.dumps({"conn_type": "generic", "password": "hf_from_the_environment"}))
    done = bench.cli("run", bench.job_file(engine=bench.fake.engine({"hf_conn_id": "hub"})))
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["rows"] == 2
    assert done.stderr.count("Done: 2 rows") == 1
    bench.assert_answered(prompts)
    assert bench.fake.start()["env"]["HF_TOKEN"] == "hf_from_the_environment"
