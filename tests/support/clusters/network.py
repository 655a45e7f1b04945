"""The network that the clusters share, and the namespaces that keep them off the rest of the machine."""

import contextlib
import itertools
import os
import select
import socket
import subprocess
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import psutil

from tests.support.daemon import own_network
from tests.support.jobs import wait_for

#: Addresses that are set aside for documentation, and so lead nowhere else.
NODE, PODS = "192.0.2.1", "203.0.113.0/24"
_EVERY_PROTOCOL = 3
_numbers = itertools.count()


def shell(script, before=()):
    done = subprocess.run([*before, "sh", "-euc", script], capture_output=True, text=True)
    assert not done.returncode, done.stderr
    return done.stdout


@contextlib.contextmanager
def private_network():
    with own_network(), mock.patch("huggingface_hub.constants.HF_HUB_OFFLINE", True):
        shell(
            f"ip link add lan type bridge; ip addr add {NODE}/24 dev lan; ip link set lan address 02:00:00:00:00:01 up"
        )
        shell("echo 1 > /proc/sys/net/ipv4/ip_forward")
        yield


class Machine:
    """A worker with a network of its own, and one cable to the cluster's."""

    def __init__(self, reaches_pods=True):
        number = 2 + next(_numbers) % 250
        self._cable = f"cable{number}"
        self._holder = subprocess.Popen(["unshare", "--net", "cat"], stdin=subprocess.PIPE)
        namespace = f"/proc/{self._holder.pid}/ns/net"
        wait_for(lambda: os.readlink(namespace) != os.readlink("/proc/thread-self/ns/net"))
        #: The words that run a command on it.
        self.enter = ["nsenter", f"--net={namespace}"]
        shell(f"ip link add {self._cable} type veth peer name eth0 netns {self._holder.pid}")
        shell(f"ip link set {self._cable} master lan up")
        route = f"ip route add {PODS} via {NODE}" if reaches_pods else ""
        shell(f"ip link set lo up; ip addr add 192.0.2.{number}/24 dev eth0; ip link set eth0 up; {route}", self.enter)

    @contextlib.contextmanager
    def capture(self):
        """Yield all the packets that cross its cable, as they do."""
        packets, done = bytearray(), threading.Event()

        def record():
            while not done.is_set() or select.select([tap], [], [], 0)[0]:
                with contextlib.suppress(TimeoutError):
                    packets.extend(tap.recv(1 << 17))

        with socket.socket(socket.AF_PACKET, socket.SOCK_RAW) as tap, ThreadPoolExecutor() as pool:
            tap.bind((self._cable, _EVERY_PROTOCOL))
            tap.settimeout(0.05)
            recording = pool.submit(record)
            try:
                yield packets
            finally:
                done.set()
            recording.result()

    def cut(self):
        """Packets vanish, and neither end is told."""
        shell(f"ip link set {self._cable} nomaster")

    def mend(self):
        shell(f"ip link set {self._cable} master lan")

    def close(self):
        self._holder.communicate()


@contextlib.contextmanager
def daemons(script, tools, prepare):
    """Run a script beside this file as the first process of its own namespaces, until the block ends.

    It gets the folder of its programs, and works in a folder that `prepare` has filled. This yields that folder, and
    the words that run a command beside the daemons.
    """
    with tempfile.TemporaryDirectory(prefix="cluster-") as name:
        folder = Path(name)
        prepare(folder)
        isolated = ["unshare", "--mount", "--uts", "--pid", "--fork", "--kill-child", "--mount-proc"]
        command = [*isolated, "bash", "-eu", Path(__file__).with_name(script), tools.resolve()]
        env = {"PATH": "/usr/sbin:/usr/bin:/sbin:/bin"}
        with (
            (folder / "script.log").open("w") as log,
            subprocess.Popen(command, cwd=folder, env=env, stdin=subprocess.PIPE, stdout=log, stderr=log) as outer,
        ):

            def ready():
                assert outer.poll() is None, "".join(path.read_text()[-1500:] for path in folder.glob("*.log"))
                return (folder / "ready").exists()

            try:
                wait_for(ready, 400, script)
                (first,) = psutil.Process(outer.pid).children()
                yield folder, ["nsenter", "--target", str(first.pid), "--mount", "--uts", "--pid"]
            finally:
                # The script ends when its input does, and the kernel then ends all that it started.
                outer.stdin.close()
                if not (folder / "ready").exists():
                    outer.kill()
