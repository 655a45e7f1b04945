"""A Slurm cluster, in which each place is a batch job."""

import asyncio
import functools
import re
import shlex
import time
from collections.abc import Sequence

from airflow_llm_provider.errors import EngineError, InvalidJob
from airflow_llm_provider.runtimes.far.program import RANK, TOO_OLD, TRY_AGAIN
from airflow_llm_provider.runtimes.far.shell import Outcome, Shell, python_script, with_input
from airflow_llm_provider.runtimes.far.site import Ended, Full, Pending, Running, Site, Unreachable, Whereabouts

_NO_ANSWER = re.compile(r"Unable to contact|timed out|temporarily|Zero Bytes|in standby mode|Connection refused", re.I)
_NEVER = re.compile(r"Invalid(Account|QOS)|DependencyNeverSatisfied")
# Of several partitions, Slurm names the reason of only one, and another may yet take the job.
_NEVER_IN_PARTITION = re.compile(
    r"Partition(TimeLimit|NodeLimit|Config)|BadConstraints|(QOS|Assoc)Max\w+Per(Job|Node)|QOSMin|(Account|QOS)NotAllowed"
)
_REASONS = {"Resources": "no node has enough free", "Priority": "other jobs are ahead of it"}
_TAKEN_AWAY = {
    "CANCELLED": "was cancelled",
    "PREEMPTED": "was preempted",
    "NODE_FAIL": "lost its node",
    "BOOT_FAIL": "lost its node",
    "SUSPENDED": "was suspended",
}
# It gives its standard input to every node. When one fails or ends, it ends the others, even if the task is gone.
_ON_EACH_NODE = (
    "srun --export=ALL --input=all --mpi=none --cpu-bind=none --kill-on-bad-exit=1 --wait=10 "
    f"""sh -c '{RANK}=$SLURM_NODEID exec "$@"' sh"""
)


class Cluster(Site):
    noun = "Slurm job"
    signalled = "was cancelled or preempted, or has reached its time limit"

    def __init__(self, shell: Shell, flags: Sequence[str], venv: str | None, nodes: int = 1) -> None:
        self._shell, self._flags, self._venv, self.nodes = shell, flags, venv, nodes
        self._jobs: dict[str, tuple[str, int]] = {}

    async def submit(self, name: str, program: str, port: int) -> str:
        sbatch = shlex.join(["sbatch", "--parsable", *self._flags, f"--job-name={name}"])
        script = python_script(program, self._venv, _ON_EACH_NODE if self.nodes > 1 else "")
        made = await self._run(with_input(sbatch, f"#!/bin/sh\n{script}", "END_OF_JOB"))
        if re.search("MaxSubmit|GrpSubmit", made.errors):
            raise Full(f"Slurm takes no further job of this user for now: {made.said}.")
        if made.status:
            raise InvalidJob(
                f"Slurm refuses the engine's job: {made.said}. Check the runtime's partition, account, time and "
                "options, and the engine's tensor_parallel and nodes."
            )
        # A login's own scripts may print first.
        if not (found := re.search(r"^(\d+)(;\S+)?\s*\Z", made.output, re.MULTILINE)):
            await self.remove(name)
            raise InvalidJob(
                f"sbatch's output doesn't end in the job's number, so the job was cancelled: {made.output[-300:]!r}. "
                "If a script of the cluster wraps sbatch, put the real one first on the PATH."
            )
        self._jobs[name] = found[1], port
        return f"the Slurm job {found[1]} ({name})"

    async def status(self, name: str) -> Pending | Running | Ended:
        number, port = self._jobs[name]
        if not (job := await self._show("job", number)):
            return Ended("is no longer known to Slurm", preempted=True)
        state, reason = job["JobState"], job.get("Reason", "None")
        if state == "TIMEOUT" or (state, reason) == ("COMPLETING", "TimeLimit"):
            return Ended("reached its time limit", preempted=True, advice="Raise the runtime's time.")
        if (state, reason) == ("RUNNING", "Prolog"):
            return Pending("its node runs the cluster's Prolog", holding=self.nodes)
        if state == "RUNNING":
            nodes = [job["BatchHost"]] if self.nodes == 1 else await self._names(job["NodeList"])
            return Running({rank: await self._whereabouts(node, port + rank) for rank, node in enumerate(nodes)})
        if state == "PENDING":
            if _NEVER.match(reason) or (_NEVER_IN_PARTITION.match(reason) and "," not in job["Partition"]):
                raise InvalidJob(
                    f"Slurm will never start the job {number} in the partition {job['Partition']}, for the reason "
                    f"{reason}. Compare the runtime's time, account and options with that partition's limits."
                )
            meaning = f" ({_REASONS[reason]})" if reason in _REASONS else ""
            return Pending(f"its job is pending in {job['Partition']}, for the reason {reason}{meaning}")
        if state in ("CONFIGURING", "COMPLETING"):
            return Pending(f"its job is {state.lower()}", holding=self.nodes)
        return self._ending(state, job.get("ExitCode", ""))

    async def remove(self, name: str) -> None:
        if (cancelled := await self._run(f"scancel {_ours(name)}")).status:
            raise EngineError(f"scancel says: {cancelled.said}.")
        deadline = time.monotonic() + 10
        while time.monotonic() < deadline and await self.remains(name):
            await asyncio.sleep(0.3)

    async def remains(self, name: str) -> bool:
        return name in (await self._run(f"squeue --all --format=%j {_ours(name)}")).output

    async def close(self) -> None:
        await self._shell.close()

    def _ending(self, state: str, exit_code: str) -> Ended:
        status, _, signal = exit_code.partition(":")
        if state in _TAKEN_AWAY:
            return Ended(_TAKEN_AWAY[state], preempted=True)
        if state == "OUT_OF_MEMORY":
            return Ended("was killed for lack of memory. Ask for more, with --mem in options", preempted=False)
        if status in ("126", "127", str(TOO_OLD)):
            raise InvalidJob(
                "The job's node has no Python 3.10 or later. Name a venv that has one, and that it can see."
            )
        if self.nodes > 1 and status.isdecimal() and int(status) > 128:  # That is how srun reports a signal.
            status, signal = "0", str(int(status) - 128)
        if status in ("0", str(TRY_AGAIN)):
            return Ended("ended" if signal == "0" else f"was killed by signal {signal}", preempted=True)
        return Ended(f"failed with status {status} (to see why, put --output=FILE in options)", preempted=False)

    async def _names(self, node_list: str) -> list[str]:
        """Spell out a list such as gpu-[1-2]. A login's own scripts may print first."""
        if (shown := await self._run(shlex.join(["scontrol", "show", "hostnames", node_list]))).status:
            raise Unreachable(f"Slurm doesn't answer: {shown.said}.")
        return shown.output.split()[-self.nodes :]

    async def _whereabouts(self, node: str, port: int) -> Whereabouts:
        address = (await self._show("node", node)).get("NodeAddr", node)
        return Whereabouts(node, address, {self._shell.way: functools.partial(self._shell.route, address, port)})

    async def _show(self, kind: str, name: str) -> dict[str, str]:
        shown = await self._run(shlex.join(["scontrol", "--oneliner", "show", kind, name]))
        if shown.status and kind == "job" and "Invalid job id" not in shown.errors + shown.output:
            raise Unreachable(f"Slurm doesn't answer: {shown.said}.")
        # Of two values for a name the first counts, since a user's own text comes later.
        return {} if shown.status else dict(reversed(re.findall(r"(\w+)=(\S*)", shown.output)))

    async def _run(self, script: str) -> Outcome:
        outcome = await self._shell.run(script)
        if outcome.status == 127:
            raise InvalidJob(
                f"Slurm's commands are not on the PATH of {self._shell.host}: {outcome.said}. Give the runtime the "
                "ssh_conn_id of a login node on which `ssh HOST sbatch --version` works."
            )
        if outcome.status and _NO_ANSWER.search(outcome.errors):
            raise Unreachable(f"Slurm doesn't answer: {outcome.said}.")
        return outcome


def _ours(name: str) -> str:
    return f'--name={name} --user="$(id -u)"'
