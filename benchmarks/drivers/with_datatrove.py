"""datatrove's inference runner on an endpoint, with its defaults."""

import sys

from datatrove.executor import LocalPipelineExecutor
from datatrove.pipeline.inference.run_inference import InferenceConfig, InferenceRunner
from datatrove.pipeline.readers import ParquetReader
from datatrove.pipeline.writers import ParquetWriter


async def answer(document, generate):
    return (await generate({"messages": [{"role": "user", "content": document.text}], "temperature": 0})).text


if __name__ == "__main__":
    url, source, destination, _ = sys.argv[1:]
    config = InferenceConfig(server_type="endpoint", model_name_or_path="simulated", endpoint_url=url)
    steps = [ParquetReader(source, text_key="prompt"), InferenceRunner(answer, config, ParquetWriter(destination))]
    LocalPipelineExecutor(steps, logging_dir=f"{destination}/logs").run()
