"""Bespoke Curator in its batch mode, with its cache, which is how it resumes."""

import os
import sys
from importlib.resources import files

from bespokelabs import curator
from datasets import Dataset


class Answer(curator.LLM):
    def prompt(self, row):
        return row["prompt"]

    def parse(self, row, response):
        return {**row, "answer": response}


os.environ["TIKTOKEN_CACHE_DIR"] = str(files("litellm") / "litellm_core_utils/tokenizers")
url, source, destination, poll_seconds = sys.argv[1:]
backend = {"base_url": f"{url}/v1", "api_key": "none", "batch_check_interval": int(poll_seconds)}
answer = Answer(model_name="gpt-4o-mini", backend="openai", batch=True, backend_params=backend)
answer(Dataset.from_parquet(f"{source}/*.parquet")).dataset.to_parquet(f"{destination}/answers.parquet")
