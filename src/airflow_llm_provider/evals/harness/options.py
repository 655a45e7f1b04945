"""``HarnessOptions`` holds what a suite says of one of the harness's tasks, under the harness's own names."""

from os import PathLike, fspath
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, model_validator

from airflow_llm_provider.errors import InvalidJob
from airflow_llm_provider.options import Options


def _folders(value: Any) -> Any:
    listed = value if isinstance(value, list | tuple) else [value]
    return [fspath(each) if isinstance(each, PathLike) else each for each in listed]


class HarnessOptions(Options):
    noun = "benchmark"

    task: str = Field(min_length=1)
    include_path: Annotated[list[str], BeforeValidator(_folders)] = Field(default_factory=list)
    num_fewshot: int | None = Field(default=None, ge=0)
    #: This many documents of each subtask are asked, or this share of them if it is below 1.
    limit: float | None = Field(default=None, gt=0, allow_inf_nan=False)
    apply_chat_template: bool = False
    fewshot_as_multiturn: bool = True
    system_instruction: str | None = None
    chat_template_args: dict[str, Any] = Field(default_factory=dict)
    think_end_token: str | None = Field(default=None, min_length=1)
    gen_kwargs: dict[str, Any] = Field(default_factory=dict)
    max_length: int | None = Field(default=None, ge=8)
    confirm_run_unsafe_code: bool = False

    @property
    def thinks(self) -> bool:
        return bool(self.chat_template_args.get("enable_thinking"))

    @model_validator(mode="after")
    def _reasoning_is_not_scored(self) -> Self:
        if self.thinks and not self.think_end_token:
            raise InvalidJob(
                "enable_thinking needs think_end_token, or the model's reasoning would be scored as its answer. "
                'Give the text that ends the reasoning, such as think_end_token="</think>".'
            )
        return self
