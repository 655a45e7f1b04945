"""``write_requests`` turns a task's requests into the source of a batch job, tokenised as the harness does for vLLM."""

import functools
import json
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from lm_eval.api.model import TemplateLM
from lm_eval.defaults import DEFAULT_MAX_GEN_TOKS
from lm_eval.models.utils import normalize_gen_kwargs
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

from airflow_llm_provider.engines import Engine
from airflow_llm_provider.errors import InvalidJob
from airflow_llm_provider.evals.harness.model import Model
from airflow_llm_provider.evals.harness.tasks import HarnessTask, harness_errors
from airflow_llm_provider.modes.sampling import merge_sampling
from airflow_llm_provider.storage import Storage

Row = dict[str, Any]

_IDS = pa.list_(pa.int32())
#: A row is one repeat of a request, or one window of a long text. ``request`` is its place in the subtask's list.
_PLACE = {"subtask": pa.string(), "request": pa.int64(), "truncated": pa.bool_()}
_BATCH = 512
#: The harness's own vLLM runs with these, where a server would take its defaults from the model's files.
_VLLM_SAMPLING = {
    "repetition_penalty": 1.0,
    "top_p": 1.0,
    "top_k": 0,
    "min_p": 0.0,
    "extra_body": {"skip_special_tokens": False, "spaces_between_special_tokens": False},
}


def write_requests(
    task: HarnessTask, model: Model, engine: Engine, storage: Storage, url_of: Callable[[str], str]
) -> list[str]:
    """Write one Parquet file for each mode that the task needs, and return those modes."""
    task.build_requests(functools.partial(model.chat_prompt, variables=task.options.chat_template_args))
    recorder = _Recorder(model, engine, task.options.max_length or model.max_length, task.options.think_end_token)
    generates = {each.request_type == "generate_until" for subtask in task.subtasks for each in subtask.instances}
    if False in generates and not ("loglikelihood" in engine.modes and engine.takes_token_ids):
        raise InvalidJob(f"{task.name} is scored by log-likelihood, which {engine.name} can't give. Use VLLM.")
    if False in generates and task.options.thinks:
        raise InvalidJob(
            f"{task.name} is scored by log-likelihood, so the model has no room to reason. Leave enable_thinking out "
            "of this benchmark's chat_template_args."
        )
    modes = sorted("completion" if each else "loglikelihood" for each in generates)
    for mode in modes:
        schema = _schema(mode, engine)
        with storage.open(url_of(mode), "wb") as file, pq.ParquetWriter(file, schema, compression="zstd") as writer:
            for rows in _batches(task, recorder, mode):
                writer.write_table(pa.Table.from_pylist(rows, schema))
    return modes


def stop_strings(generation: Mapping[str, Any]) -> list[str]:
    return [each for each in normalize_gen_kwargs(dict(generation))["until"] if each]


def _schema(mode: str, engine: Engine) -> pa.Schema:
    own = {"sampling": pa.string()} if mode == "completion" else {"choices": pa.list_(_IDS)}
    return pa.schema({**_PLACE, "text": pa.string(), "prompt": _IDS if engine.takes_token_ids else pa.string(), **own})


def _batches(task: HarnessTask, recorder: "_Recorder", mode: str) -> Iterator[list[Row]]:
    rows: list[Row] = []
    for subtask in task.subtasks:
        for number, instance in enumerate(subtask.instances):
            if (instance.request_type == "generate_until") == (mode == "completion"):
                with harness_errors(f"tokenise document {instance.doc_id} of {subtask.task_name}"):
                    [made] = getattr(recorder, instance.request_type)([instance], disable_tqdm=True)
                rows += ({"subtask": subtask.task_name, "request": number, **row} for row in made)
            if len(rows) >= _BATCH:
                yield rows
                rows = []
    yield rows


class _Recorder(TemplateLM):  # type: ignore[misc]
    """To the harness this is a model. In place of each request's answer, it returns the rows that will ask for it."""

    def __init__(self, model: Model, engine: Engine, max_length: int, think_end_token: str | None) -> None:
        super().__init__()
        self.model, self.engine, self.max_length, self.think_end_token = model, engine, max_length, think_end_token
        # A question's choices follow each other, with the same context.
        self._encode = functools.lru_cache(4)(model.encode)

    @property
    def eot_token_id(self) -> int:
        return self.model.prefix_id

    def tok_encode(self, string: str, add_special_tokens: bool | None = None) -> list[int]:
        return self._encode(string, add_special_tokens is not False)

    def _loglikelihood_tokens(self, requests: list[Any], disable_tqdm: bool = False) -> list[list[Row]]:
        return [self._likelihood("".join(texts), context, continuation) for texts, context, continuation in requests]

    def loglikelihood_rolling(self, requests: list[Any], disable_tqdm: bool = False) -> list[list[Row]]:
        def windows(text: str) -> list[Row]:
            # One token is the first window's context, and vLLM needs room to write one more.
            found = get_rolling_token_windows(self.tok_encode(text), self.prefix_token_id, self.max_length - 2, 1)
            return [row for window in found for row in self._likelihood(None, *make_disjoint_window(window))]

        return [windows(request.args[0]) for request in requests]

    def generate_until(self, requests: list[Any], disable_tqdm: bool = False) -> list[list[Row]]:
        return [self._generation(*request.args, repeats=request.repeats or 1) for request in requests]

    def _likelihood(self, text: str | None, context: list[int], continuation: list[int]) -> list[Row]:
        if not continuation:  # The sum over no tokens is known without asking.
            return []
        kept = (context or [self.prefix_token_id])[-max(self.max_length - 1 - len(continuation), 1) :]
        return [{"text": text, "prompt": kept, "choices": [continuation], "truncated": len(kept) < len(context)}]

    def _generation(self, text: str, generation: Mapping[str, Any], *, repeats: int) -> list[Row]:
        sampling, ids = self._sampling(generation), self.tok_encode(text) or [self.prefix_token_id]
        if (room := self.max_length - sampling["max_tokens"]) < 1:
            raise InvalidJob(
                f"An answer may take {sampling['max_tokens']:,} tokens, which leaves none of the {self.max_length:,} "
                "for the prompt. Lower max_gen_toks in gen_kwargs, or raise max_length."
            )
        prompt = ids[-room:] if self.engine.takes_token_ids else self.model.as_text(text, ids, room)
        row = {"text": text, "prompt": prompt, "truncated": len(ids) > room}
        seeds = [{"seed": sampling["seed"] + number} if "seed" in sampling else {} for number in range(repeats)]
        return [row | {"sampling": json.dumps(sampling | seed)} for seed in seeds]

    def _sampling(self, generation: Mapping[str, Any]) -> dict[str, Any]:
        given = dict(normalize_gen_kwargs(dict(generation), DEFAULT_MAX_GEN_TOKS))
        del given["until"]
        given.setdefault("temperature", float(given.pop("do_sample")))
        # A model's reasoning may hold a stop string, so then the text is cut only afterwards.
        stop = [] if self.think_end_token else stop_strings(generation)
        given |= {"max_tokens": given.pop("max_gen_toks"), "stop": stop}
        sampling = merge_sampling(_VLLM_SAMPLING if self.engine.kind == "vllm" else {}, given)
        self.engine.check_sampling("completion", sampling)
        return sampling
