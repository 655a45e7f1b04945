"""python -m benchmarks [NAME ...] [--gsm8k FILE] [--plot FILE]: us beside the peers, on an otherwise idle machine."""

import argparse
import json
import tempfile
from collections import defaultdict
from pathlib import Path

from benchmarks import large_rows, nightly, real_vllm, simulated, steps
from benchmarks.harness import PEERS, add_commit
from benchmarks.plot import plot

SIMULATED = {
    work.__name__: work
    for works in (
        (
            simulated.busy,
            simulated.cache,
            simulated.cpu,
            simulated.memory,
            simulated.workers,
        ),
        (large_rows.large_rows, large_rows.large_answers),
        (nightly.snapshot, nightly.jobs, nightly.order, nightly.big_cache, nightly.resume, nightly.rerun),
        (steps.steps, steps.steps_memory, steps.steps_on_documents),
    )
    for work in works
}
REAL = {work.__name__: work for work in (real_vllm.gsm8k, real_vllm.documents, real_vllm.real_snapshot)}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("names", nargs="*", help=f"any of: {', '.join([*SIMULATED, *REAL])}; by default all")
parser.add_argument("--gsm8k", type=Path, help="GSM8K's test.jsonl, which the runs on real vLLM need")
parser.add_argument("--plot", type=Path, help="where to write the chart of busy, cache and cpu")
parser.add_argument("--without", action="append", default=[], choices=list(PEERS), help="a peer to leave out")
parser.add_argument("--beside", action="append", default=[], help="a commit to measure too, in busy, cpu and rerun")
arguments = parser.parse_args()
for commit in arguments.beside:
    add_commit(commit)
for peer in arguments.without:
    del PEERS[peer]
names = arguments.names or [*SIMULATED, *REAL]
if unknown := set(names) - {*SIMULATED, *REAL}:
    parser.error(f"there is no benchmark {unknown.pop()}")
if REAL.keys() & names and not arguments.gsm8k:
    parser.error("the runs on real vLLM need --gsm8k")

figures = defaultdict(dict)
for name in names:
    with tempfile.TemporaryDirectory() as folder:
        if name in REAL:
            questions = [json.loads(line)["question"] for line in arguments.gsm8k.read_text().splitlines()]
            results = REAL[name](Path(folder), questions)
        else:
            results = SIMULATED[name](Path(folder))
        for measured, driver, value in results:
            figures[measured][driver] = value
            print(f"{'real' if name in REAL else 'simulated':<10}{measured:<44}{driver:<22}{value:9.3f}", flush=True)
if arguments.plot:
    arguments.plot.write_text(plot(figures))
