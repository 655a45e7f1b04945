"""Says what to do about each kind of failed or cut-off row. A run that follows the advice is never refused."""

import json
from dataclasses import dataclass, replace

from airflow_llm_provider.job import Job
from airflow_llm_provider.reporting.report.survey import CUT_OFF, Survey
from airflow_llm_provider.runtimes import Remote

_INPUTS, _ANYTHING = 'overwrite="inputs"', "overwrite=True"
_MEND_ROWS = "Mend or remove these rows in the source, and run the job again with"
_INSTEAD = " That changes the job, so overwrite must then be True."
_MOST_TIMES = 20


@dataclass(frozen=True)
class NextStep:
    #: The kinds of row that it mends, with how many there are of each.
    kinds: dict[str, int]
    words: str
    #: The arguments that the words end in, ready to paste into a Dag.
    arguments: str = ""
    #: Another way, or what else to know.
    note: str = ""

    def __str__(self) -> str:
        return " ".join(filter(None, [self.words, self.arguments and f"`{self.arguments}`.", self.note]))


def next_steps(job: Job, survey: Survey) -> list[NextStep]:
    """Return a step for each kind of row. Cut-off and invalid answers share one, since a job has one ``ask_again``."""
    can_ask_again = "ask_again" in job.make_mode().arguments and not job.steps
    mended = ("invalid_output",) if job.preview else (CUT_OFF, "invalid_output")
    again = {kind: rows for kind, rows in survey.kinds.items() if can_ask_again and kind in mended}
    steps = [NextStep({kind: rows}, *_advice(job, kind)) for kind, rows in survey.kinds.items() if kind not in again]
    steps += [_ask_again(job, again, survey.has_keys)] if again else []
    if not any(_ANYTHING in step.arguments for step in steps):
        return steps
    # One run can follow all the steps, and the wider permission covers the other.
    return [
        replace(step, arguments=step.arguments.replace(_INPUTS, _ANYTHING), note=step.note.replace(_INSTEAD, ""))
        for step in steps
    ]


def _ask_again(job: Job, kinds: dict[str, int], keeps_answers: bool) -> NextStep:
    before = job.ask_again
    when: list[str] = list(before.when) if before else []
    sampling, times = dict(before.sampling) if before else {}, before.times if before else 1
    note = "The other rows keep their answers."
    if not keeps_answers:
        note = "An earlier release made some of these results, and all of those are asked again."
    if CUT_OFF in kinds:
        when.append("length")
        most = job.make_mode().request_sampling(sampling)["max_tokens"]
        sampling = {name: value for name, value in sampling.items() if name != "max_completion_tokens"}
        sampling["max_tokens"] = 2 * most
        note += f" The model's context must hold a prompt and {2 * most:,} more tokens."
        if job.sampling_column:
            note += " If rows have a max_tokens of their own, choose a number above the largest."
    if "invalid_output" in kinds:
        when.append("invalid_output")
        times = min(times + 1, _MOST_TIMES)
    value = {"when": list(dict.fromkeys(when))} | ({"sampling": sampling} if sampling else {})
    # Python's own spelling, for sampling that holds True or None, with the quotes that a job file takes too.
    spelled = json.dumps(value | ({"times": times} if times > 1 else {}), ensure_ascii=False)
    if any(word in spelled for word in ("true", "false", "null")):
        spelled = repr(json.loads(spelled))
    return NextStep(kinds, "To ask again for these rows, run the job with", f"ask_again={spelled}, {_ANYTHING}", note)


def _advice(job: Job, kind: str) -> tuple[str, ...]:
    """Return the words, the arguments and the note for one kind."""
    ours = not isinstance(job.engine.runtime, Remote)
    match kind:
        case "unavailable":
            return ("Once the engine is well, run the job again as it is. Only these rows are asked again.",)
        case "timeout":
            return (
                "Run the job again with",
                f"row_timeout={2 * job.row_timeout:.10g}",
                "Only these rows are asked again.",
            )
        case "invalid_input" if job.function:
            note = "Or mend your function, which needs no overwrite while the other rows keep their prompts."
            return _MEND_ROWS, _INPUTS, note
        case "invalid_input":
            return _MEND_ROWS, _INPUTS
        case "too_long":
            ways = ["Or raise the engine's context length, which needs no overwrite."] * ours
            if "truncate_column" in job.engine.features and not (job.truncate_column or job.steps):
                ways.append(f"Or name the long column in truncate_column.{_INSTEAD}")
            shorten = "Shorten these rows in the source, and run the job again with"
            return shorten, _INPUTS, " ".join(ways)
        case "rejected" | "crashed_engine":
            return (
                _MEND_ROWS,
                _INPUTS,
                "If an option of the engine is the cause, change it and run the job again." * ours,
            )
        case "step_failed":
            return (
                "Mend the steps function, and run the job again with",
                _ANYTHING,
                "That is needed only if other rows now ask or return something else. No saved call is paid for again.",
            )
        case "invalid_output" if not job.steps:
            return _MEND_ROWS, _INPUTS, f"If the model's numbers overflow, choose a wider dtype.{_INSTEAD}"
        case "invalid_output":
            return "Let the steps function catch RowFailed and ask again, and run the job with", _ANYTHING
    if job.preview:
        return ("To get these answers whole, raise max_tokens, and try the preview again.",)
    return "Raise max_tokens where these calls are made, and run the job again with", _ANYTHING
