"""With ``ask_again``, a row whose answer was cut off or is invalid is asked again, with other sampling or a hint."""

from typing import Any

from msgspec.structs import replace

from airflow_llm_provider.errors import InvalidJob
from airflow_llm_provider.modes.asker import Asker
from airflow_llm_provider.modes.base import Mode, Prepared
from airflow_llm_provider.modes.options import AskAgain
from airflow_llm_provider.modes.sampling import merge_sampling
from airflow_llm_provider.types import TRANSIENT_KINDS, Answer, Request, is_token_ids


def check_ask_again(options: AskAgain, mode: Mode) -> None:
    """Refuse sampling that the mode wouldn't take, and options with which nothing would ever be asked again."""
    first, again = mode.request_sampling(), mode.request_sampling(options.sampling)
    is_sampled = not Request(mode.name, "", first).deterministic or mode.job.sampling_column
    if again == first and not is_sampled and not {"invalid_output", *TRANSIENT_KINDS} & set(options.when):
        raise InvalidJob(
            "ask_again would repeat the same request, and get the same answer. Give it sampling of its own, such "
            f'as "sampling": {{"max_tokens": {2 * first["max_tokens"]}}}.'
        )


async def pursue(options: AskAgain, mode: Mode, prepared: Prepared, reply: Answer, engine: Asker) -> Answer:
    """Ask until the answer is good, or ``times`` is used up. The result has the tokens of all the tries."""
    request, tries = prepared.requests[0], [reply]
    if prepared.direct and not reply.input_truncated:
        engine.keep(request, reply, paid=prepared.reply is None)
    sampling = {**request.sampling, **merge_sampling({}, options.sampling)}
    while len(tries) <= options.times and options.applies_to(last := tries[-1]):
        again = replace(request, prompt=_with_hint(request, last), sampling=sampling)
        if again == request and again.deterministic and not (last.error and last.error.transient):
            break  # The answer would be the same.
        request = again
        tries.append(await mode.ask(request, prepared.row, engine, direct=False))
    result = tries[-1]
    if result.error and result.text is None:  # An earlier try's text was paid for, and may still be of use.
        result = replace(result, text=next((one.text for one in reversed(tries) if one.text), None))
    return replace(result.with_cost_of(*tries[:-1]), key=None)


def _with_hint(request: Request, answer: Answer) -> str | list[Any]:
    """Give an invalid answer back to the model, with what was wrong. One that was cut off only needs more room."""
    prompt, error = request.prompt, answer.error
    if not (error and error.kind == "invalid_output" and answer.text) or answer.finish_reason == "length":
        return prompt
    hint = f"{error.message}\nGive the whole answer again, corrected."
    if isinstance(prompt, str):
        return f"{prompt}{answer.text}\n\n{hint}\n"
    turns = [{"role": "assistant", "content": answer.text}, {"role": "user", "content": hint}]
    return prompt if is_token_ids(prompt) else [*prompt, *turns]
