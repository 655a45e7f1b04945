"""Daft's prompt function on an endpoint, with its defaults."""

import sys

import daft
from daft.ai.openai.provider import OpenAIProvider
from daft.functions import prompt

url, source, destination, _ = sys.argv[1:]
provider = OpenAIProvider(base_url=f"{url}/v1", api_key="none")
answer = prompt(daft.col("prompt"), provider=provider, model="simulated", use_chat_completions=True, temperature=0)
daft.read_parquet(f"{source}/*.parquet").with_column("answer", answer).write_parquet(destination)
