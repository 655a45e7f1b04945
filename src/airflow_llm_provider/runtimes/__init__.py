"""Where an engine runs. Dag files import this, so each runtime imports its machinery only when it is used."""

from airflow_llm_provider.runtimes.base import Deployment, Runtime
from airflow_llm_provider.runtimes.batch import BatchAPI
from airflow_llm_provider.runtimes.docker import Docker
from airflow_llm_provider.runtimes.kubernetes import Kubernetes
from airflow_llm_provider.runtimes.process import Process
from airflow_llm_provider.runtimes.remote import Remote
from airflow_llm_provider.runtimes.replica import Replica
from airflow_llm_provider.runtimes.slurm import Slurm
from airflow_llm_provider.runtimes.ssh import SSH

__all__ = ["SSH", "BatchAPI", "Deployment", "Docker", "Kubernetes", "Process", "Remote", "Replica", "Runtime", "Slurm"]

RUNTIMES: dict[str, type[Runtime]] = {
    runtime.kind: runtime for runtime in (Process, Docker, Kubernetes, SSH, Slurm, Remote, BatchAPI)
}
