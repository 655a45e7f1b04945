"""Sampling options, under OpenAI's names on every engine."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field

from airflow_llm_provider.errors import InvalidJob
from airflow_llm_provider.options import Options, check_keys


class SamplingOptions(Options):
    noun = "sampling"
    model_config = ConfigDict(allow_inf_nan=False)

    temperature: Annotated[float, Field(ge=0)] | Literal["default"] | None = None
    max_tokens: int | None = Field(None, ge=1)
    top_p: float | None = Field(None, gt=0, le=1)
    top_k: int | None = Field(None, ge=-1)
    min_p: float | None = Field(None, ge=0, le=1)
    frequency_penalty: float | None = Field(None, ge=-2, le=2)
    presence_penalty: float | None = Field(None, ge=-2, le=2)
    repetition_penalty: float | None = Field(None, gt=0)
    # A seed has 64 bits, and each of up to 1,024 samples adds its number to it.
    seed: int | None = Field(None, ge=-(2**63), le=2**64 - 1024)
    stop: list[str] | None = None
    logit_bias: dict[str, float] | None = None
    logprobs: bool | None = None
    top_logprobs: int | None = Field(None, ge=0)
    tools: list[dict[str, Any]] | None = None
    tool_choice: str | dict[str, Any] | None = None
    response_format: dict[str, Any] | None = None
    reasoning_effort: str | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    dimensions: int | None = Field(None, ge=1)
    language: str | None = Field(None, min_length=1)
    adapter: str | None = None
    extra_body: dict[str, Any] | None = None


#: These names are accepted too. Each has the option beside which it makes sense.
OTHER_NAMES = {"max_completion_tokens": "max_tokens", "n": "max_tokens"}

#: What ``extra_body`` can't hold, under the names that the engines have for it, and why.
_RESERVED = {
    name: reason
    for names, reason in {
        "model models fallbacks adapter": "would ask another model than the engine's. Name the model on the engine",
        "messages prompt input inputs text system query queries documents text_1 text_2 input_ids prompt_token_ids "
        "input_embeds prompt_embeds file images image_data audio_data video_data": (
            "would replace the row's prompt, or add to it. Put that in the job's prompt or image_columns"
        ),
        "truncate truncate_prompt_tokens": "would let the server cut a prompt without saying so. Use truncate_column",
        "n num_return_sequences": "would pay for answers that are thrown away. Set the job's samples",
        "stream stream_options details encoding_format embed_dtype endianness return_full_text": (
            "would change the form of the reply, which could then be misread. Leave it out"
        ),
    }.items()
    for name in names.split()
}
#: These say only what holds anyway.
_HARMLESS = {"n": 1, "num_return_sequences": 1, "stream": False, "truncate": False, "return_full_text": False}
#: The provider reads these too, wherever they stand.
_NUMBERS = {"temperature", "top_k", "max_tokens", "max_completion_tokens", "logprobs", "top_logprobs", "dimensions"}


def merge_sampling(base: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """Lay ``given`` over ``base``, check the result, and give it one spelling. A None in ``given`` changes nothing."""
    check_keys(given, [*SamplingOptions.model_fields, *OTHER_NAMES], "sampling")
    options = {name: value for name, value in given.items() if value is not None}
    if options.pop("n", 1) != 1:
        raise InvalidJob("For several answers to a row, set the job's samples in place of sampling's n.")
    if "max_completion_tokens" in options:
        options["max_tokens"] = options.pop("max_completion_tokens")
    if isinstance(options.get("stop"), str):
        options["stop"] = [options["stop"]]
    if type(options.get("logprobs")) is int:  # The completion route's spelling.
        options["top_logprobs"] = options.pop("logprobs")
    if "top_logprobs" in options:
        options["logprobs"] = True
    merged = SamplingOptions.parse({**base, **options}).model_dump(exclude_none=True)
    if "" in merged.get("stop", ()):
        raise InvalidJob("Sampling's stop holds an empty string, which would end every answer at once.")
    for name, value in merged.get("extra_body", {}).items():
        if name in _RESERVED and (name, value) not in _HARMLESS.items():
            raise InvalidJob(f"Sampling's extra_body holds {name}, which {_RESERVED[name]}.")
        if name in _NUMBERS and not isinstance(value, int | float):
            raise InvalidJob(f"The {name} in sampling's extra_body is {value!r:.50}, and must be a number.")
    described = merged.get("response_format", {}).get("json_schema", {})
    if not (isinstance(described, dict) and isinstance(described.get("schema", {}), dict)):
        raise InvalidJob("The json_schema in sampling's response_format must be an object, and so must its schema.")
    return {name: value for name, value in merged.items() if value is not False and value != []}
