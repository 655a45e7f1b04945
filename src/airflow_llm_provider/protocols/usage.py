"""What a reply was billed for, in each of the ways in which servers say that."""

from typing import Any

import msgspec

from airflow_llm_provider.types import Answer


class _PromptDetails(msgspec.Struct, gc=False):
    cached_tokens: int | None = None


class _CompletionDetails(msgspec.Struct, gc=False):
    reasoning_tokens: int | None = None


class Usage(msgspec.Struct, gc=False):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    total_tokens: int | None = None
    prompt_tokens_details: _PromptDetails | None = None
    completion_tokens_details: _CompletionDetails | None = None
    #: These are DeepSeek's and Moonshot's names for the cached part of the prompt.
    prompt_cache_hit_tokens: int | None = None
    cached_tokens: int | None = None
    #: These are Anthropic's, whose ``input_tokens`` leaves out all that went into its cache or came from there.
    input_tokens: int | None = None
    output_tokens: int | None = None
    cache_creation_input_tokens: int | None = None
    cache_read_input_tokens: int | None = None
    #: Of a transcription.
    seconds: float | None = None

    def counts(self) -> tuple[int | None, int | None, int | None, int | None]:
        """Return an answer's prompt, completion, cached and call tokens. Hidden thinking counts as completion."""
        prompt, completion, total = self.prompt_tokens, self.completion_tokens, self.total_tokens or 0
        if prompt is None and self.input_tokens is not None:
            prompt = self.input_tokens + (self.cache_creation_input_tokens or 0) + (self.cache_read_input_tokens or 0)
        if completion is None:
            completion = self.output_tokens
        thought = self.completion_tokens_details and self.completion_tokens_details.reasoning_tokens
        if thought and thought > (completion or 0) and not total:  # So many can't be a part of the completion's.
            completion = (completion or 0) + thought
        cached = self.prompt_tokens_details.cached_tokens if self.prompt_tokens_details else None
        if cached is None:
            cached = self.cache_read_input_tokens or self.prompt_cache_hit_tokens or self.cached_tokens
        if prompt is not None and prompt >= 0:
            return prompt, total - prompt if total > prompt + max(completion or 0, 0) else completion, cached, None
        return None, completion, cached, max(0, total - max(completion or 0, 0)) or None

    def billed(self, **fields: Any) -> Answer:
        """Make an answer with these counts."""
        prompt, completion, cached, call = self.counts()
        seconds = self.seconds if self.seconds is not None and 0 <= self.seconds < 1e9 else None
        fields |= {"prompt_tokens": prompt, "completion_tokens": completion, "cached_tokens": cached}
        return Answer(**fields, call_tokens=call, audio_seconds=seconds)

    def read_tokens(self) -> int | None:
        """Return all the tokens of a request that makes no text, such as one for embeddings."""
        prompt, completion, _, call = self.counts()
        return max(prompt or 0, 0) + max(completion or 0, 0) + (call or 0) or prompt


def billed_in(body: object) -> Answer | None:
    """Return what a decoded reply says was billed, whatever else it holds."""
    try:
        return msgspec.convert(body["usage"], Usage).billed() if isinstance(body, dict) and "usage" in body else None
    except msgspec.ValidationError:
        return None
