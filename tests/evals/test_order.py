"""A suite sends the longest answers first."""

import json

from tests.support.suites import Nights, write_lines


def replying(name, tokens, prompt_tokens=10):
    usage = {"prompt_tokens": prompt_tokens, "completion_tokens": tokens}
    reply = {"choices": [{"message": {"content": "Yes"}, "finish_reason": "stop"}], "usage": usage}
    return {"prompt": f"{name} RAW={json.dumps(reply).encode().hex()}"}


def test_the_first_night_goes_by_the_limits_and_the_second_by_each_rows_length(bench):
    rows = {
        "brief": [replying("b2", 5), replying("b1", 9), replying("b3", 500), replying("b4", 40, prompt_tokens=4000)],
        "wordy": [replying("w3", 100), replying("w2", 110), replying("w4", 900), replying("w1", 8)],
    }
    benchmarks = [
        {"name": name, "source": write_lines(bench.folder / f"{name}.jsonl", rows[name]), "sampling": sampling}
        for name, sampling in {"brief": {"max_tokens": 512}, "wordy": {"max_tokens": 1024}}.items()
    ]
    nights = Nights(bench.folder, bench.fake.engine(load_seconds=0.5))
    for day in (1, 2):
        nights.run(day, benchmarks, scorer={"kind": "regex", "pattern": "Yes"}, max_concurrency=1)
    sent = " ".join(each["prompt"][:2] for each in bench.fake.lines("requests"))
    assert sent == "w1 w2 w3 w4 b1 b2 b3 b4 " + "w4 b3 w2 w3 w1 b1 b2 b4"
    assert [each["destination"].split("/")[-2] for each in nights.answered] == ["brief", "wordy"]
