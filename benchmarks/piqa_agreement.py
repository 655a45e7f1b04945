"""How often our log-likelihood choice on PIQA is lm-evaluation-harness's, for the same model on a CPU.

make .venv/.ready .venvs/vllm/.ready
make --eval 'lm-eval: ; sh -eu benchmarks/install/lm-eval.sh .venvs/lm-eval' lm-eval
.venv/bin/python benchmarks/piqa_agreement.py valid.jsonl valid-labels.lst
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq

VENVS = Path(__file__).resolve().parents[1] / ".venvs"
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
VLLM_ENV = {"VLLM_CPU_KVCACHE_SPACE": "1", "TORCHDYNAMO_DISABLE": "1"}


def write(path: Path, *values: object) -> str:
    path.write_text("\n".join(map(json.dumps, values)))
    return str(path)


def ours(source: str, work: Path) -> list[dict]:
    engine = {
        "kind": "vllm",
        "model": MODEL,
        "dtype": "float32",
        "max_model_len": 1024,
        "args": ["--enforce-eager"],
        "runtime": {"kind": "process", "venv": str(VENVS / "vllm"), "env": VLLM_ENV},
    }
    job = {
        "engine": engine,
        "source": source,
        "destination": str(work / "results"),
        "mode": "loglikelihood",
        "prompt": "Question: ${goal}\nAnswer:",
        "choices_column": "choices",
    }
    scoring = {
        "results": job["destination"],
        "destination": str(work / "eval"),
        "scorer": ["multiple_choice", "multiple_choice_norm"],
        "expected": "label",
    }
    for command, spec in (("run", job), ("eval", scoring)):
        subprocess.run(
            [Path(sys.executable).with_name("airflow-llm"), command, write(work / "spec.json", spec)], check=True
        )
    return pq.read_table(work / "eval").to_pylist()


def theirs(source: str, work: Path) -> list[dict]:
    """The harness's own PIQA prompt and metrics, over the local rows."""
    task = {
        "task": "local_piqa",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"validation": source}, "cache_dir": str(work / "cache")},
        "validation_split": "validation",
        "output_type": "multiple_choice",
        "doc_to_text": "Question: {{goal}}\nAnswer:",
        "doc_to_choice": "choices",
        "doc_to_target": "label",
        "metric_list": [{"metric": "acc"}, {"metric": "acc_norm"}],
    }
    write(work / "task.yaml", task)
    command = [VENVS / "lm-eval/bin/lm_eval", "--model", "hf", "--model_args", f"pretrained={MODEL},dtype=float32"]
    command += ["--tasks", task["task"], "--include_path", work, "--device", "cpu", "--batch_size", "8"]
    command += ["--log_samples", "--output_path", work / "harness"]
    subprocess.run(command, check=True, env=os.environ | {"HF_DATASETS_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"})
    [samples] = (work / "harness").rglob("samples_*.jsonl")
    return sorted(map(json.loads, samples.read_text().splitlines()), key=lambda row: row["doc_id"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("questions", type=Path, help="PIQA's JSONL of goal, sol1 and sol2")
    parser.add_argument("labels", type=Path, help="its list of labels")
    parser.add_argument("--rows", type=int, default=200)
    arguments = parser.parse_args()

    questions = map(json.loads, arguments.questions.read_text().splitlines())
    rows = [
        {"goal": row["goal"], "choices": [row["sol1"], row["sol2"]], "label": int(label)}
        for row, label in zip(questions, arguments.labels.read_text().split(), strict=True)
    ][: arguments.rows]
    with tempfile.TemporaryDirectory() as folder:
        source = write(Path(folder, "piqa.jsonl"), *rows)
        pairs = list(zip(ours(source, Path(folder)), theirs(source, Path(folder)), strict=True))

    # With two choices, the same mark is the same choice.
    for our_name, their_name in (("multiple_choice", "acc"), ("multiple_choice_norm", "acc_norm")):
        our, their = np.array([(a[f"score_{our_name}"], b[their_name]) for a, b in pairs]).T
        print(
            f"{our_name}: the same choice on {np.sum(our == their)} of {len(pairs)} rows; "
            f"accuracy {our.mean():.1%}, and the harness's {their.mean():.1%}"
        )
    gaps = np.abs([np.subtract(a["llm_loglikelihoods"], [float(x[0]) for x in b["filtered_resps"]]) for a, b in pairs])
    print(f"log-likelihoods differ by {np.median(gaps):.1g} at the median, and by {gaps.max():.1g} at most")


if __name__ == "__main__":
    main()
