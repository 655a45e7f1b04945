"""A Slurm cluster of two nodes, each with its own network and an sshd, which also serve as GPU boxes.

The GPUs are stand-ins. Only the partition `pair` has the second node.
"""

import contextlib
import os
from pathlib import Path

import asyncssh

from tests.support.accelerators import build_nvml
from tests.support.clusters.network import NODE, daemons, shell
from tests.support.real import VENVS

#: The sshd forwards no ports for logins at this one.
CLOSED_PORT = 2222
SECOND_NODE = "192.0.2.254"
SLURM = f"""
ClusterName=test
SlurmctldHost=localhost({NODE})
SlurmUser=root
StateSaveLocation={{folder}}/state
SlurmdSpoolDir={{folder}}/spool/%n
SlurmdPidFile=/run/%n.pid
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_interval=1
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
PropagateResourceLimits=NONE
SelectType=select/cons_tres
SelectTypeParameters=CR_Core
PreemptType=preempt/partition_prio
PreemptMode=CANCEL
GresTypes=gpu
NodeName=node-1 NodeAddr={NODE} CPUs=16 Gres=gpu:8
NodeName=node-2 NodeAddr={SECOND_NODE} CPUs=16 Gres=gpu:8
PartitionName=pair Nodes=ALL PriorityTier=1
PartitionName=gpu Nodes=node-1 Default=YES MaxTime=60 PriorityTier=1
PartitionName=long Nodes=node-1 PriorityTier=1
PartitionName=slow Nodes=node-1 PriorityTier=1
Prolog={{folder}}/prolog
PartitionName=urgent Nodes=node-1 PriorityTier=2
"""
# Logins get an empty home, so that they neither read nor write the machine's.
SSHD = f"""
ListenAddress {{address}}
Port 22
Port {CLOSED_PORT}
HostKey {{folder}}/host
PidFile none
AuthorizedKeysFile {{folder}}/user.pub
StrictModes no
PasswordAuthentication no
MaxStartups 100
SetEnv HOME={{folder}}/home LD_LIBRARY_PATH={{folder}} FAKE_GPUS=aa FAKE_HOST={{address}}
Match LocalPort {CLOSED_PORT}
    AllowTcpForwarding no
"""


def _configure(folder):
    build_nvml(folder)
    (folder / "home").mkdir()
    (folder / "slurm.conf").write_text(SLURM.format(folder=folder))
    (folder / "prolog").write_text('#!/bin/sh\n[ "$SLURM_JOB_PARTITION" != slow ] || /bin/sleep 12\n')
    (folder / "prolog").chmod(0o755)
    (folder / "gres.conf").write_text("Name=gpu File=/dev/tty[0-7]\n")
    for number, address in enumerate((NODE, SECOND_NODE), 1):
        (folder / f"sshd-{number}.conf").write_text(SSHD.format(folder=folder, address=address))
    (folder / "munge.key").write_bytes(os.urandom(1024))
    for name in ("host", "user"):
        key = asyncssh.generate_private_key("ssh-ed25519")
        key.write_private_key(folder / name)
        key.write_public_key(folder / f"{name}.pub")
    for name in ("munge.key", "host", "user"):
        (folder / name).chmod(0o600)


@contextlib.contextmanager
def slurm():
    with daemons("slurm.sh", VENVS / "slurm", _configure) as (folder, enter):
        yield Slurm(folder, enter)


class Slurm:
    def __init__(self, folder, enter):
        self.folder = folder
        #: The words that run a command on the login node.
        self.enter = enter
        extra = {"private_key": (folder / "user").read_text(), "host_key": (folder / "host.pub").read_text()}
        self.login = {"conn_type": "ssh", "host": NODE, "login": "root", "extra": extra}
        self.second_login = self.login | {"host": SECOND_NODE}

    def run(self, script):
        return shell(script, self.enter)

    def runtime(self, folder, **options):
        return {"kind": "slurm", "partition": "gpu", "ssh_conn_id": "far", **options}

    def places(self):
        return self.run("squeue --noheader --format=%j")


class GpuBox:
    """The login node, as a host for the SSH runtime."""

    def __init__(self, cluster):
        self.login = cluster.login

    def runtime(self, folder, **options):
        return {"kind": "ssh", "ssh_conn_id": "far", "runtime": {"kind": "process"}, **options}

    def places(self):
        """The agents' folders. Another test process may have some too."""
        return " ".join(path.name for path in Path("/tmp").glob("airflow-llm-" + "[0-9a-f]" * 12 + "*"))
