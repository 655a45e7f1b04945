"""A Kubernetes cluster of one node, whose users have exactly the Role in the manual."""

import base64
import contextlib
import hashlib
import io
import json
import re
import secrets
import subprocess
import sys
import tarfile
from pathlib import Path

import yaml

from tests.support.clusters.network import NODE, PODS, daemons
from tests.support.daemon import layer
from tests.support.jobs import wait_for
from tests.support.real import VENVS

TOOLS, REPOSITORY = VENVS / "kubernetes", VENVS.parent
IMAGE, SERVER = "localhost/base:1", f"https://{NODE}:6443"
#: The same image, under the name that the manual gives to a worker's.
MANUALS_IMAGE = "registry.example.com/airflow-vllm:1"
CONTAINERD = """
version = 2
[plugins."io.containerd.internal.v1.opt"]
path = "/var/lib/opt"
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "{image}"
restrict_oom_score_adj = true
disable_apparmor = true
disable_hugetlb_controller = true
cni = {{bin_dir = "{tools}/lib/cni", conf_dir = "{folder}/cni"}}
"""
KUBELET = {
    "apiVersion": "kubelet.config.k8s.io/v1beta1",
    "kind": "KubeletConfiguration",
    "containerRuntimeEndpoint": "unix:///run/containerd/containerd.sock",
    "volumePluginDir": "/var/lib/volume-plugins",
    "authentication": {"anonymous": {"enabled": True}, "webhook": {"enabled": False}},
    "authorization": {"mode": "AlwaysAllow"},
    "nodeStatusUpdateFrequency": "2s",
    # The rest keeps it from managing the machine.
    **dict.fromkeys(("cgroupsPerQOS", "failSwapOn", "makeIPTablesUtilChains"), False),
    "enforceNodeAllocatable": [],
    "imageGCHighThresholdPercent": 100,
    "evictionHard": {"memory.available": "1Mi"},
    "resolvConf": "",
    "featureGates": {"KubeletInUserNamespace": True},
}


def kubeconfig(user, namespace=None, **cluster):
    context = {"cluster": "test", "user": "test", **({"namespace": namespace} if namespace else {})}
    return {
        "clusters": [{"name": "test", "cluster": {"server": SERVER, **cluster}}],
        "users": [{"name": "test", "user": user}],
        "contexts": [{"name": "test", "context": context}],
        "current-context": "test",
    }


def _archive(files, base=b""):
    archive = io.BytesIO(base)
    with tarfile.open(fileobj=archive, mode="a" if base else "w") as tar:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            member.size, member.mode = len(content), 0o755
            tar.addfile(member, io.BytesIO(content))
    return archive.getvalue()


def _configure(folder):
    root = _archive({"busybox": (TOOLS / "debian/bin/busybox").read_bytes()}, layer())
    config = {
        "os": "linux",
        "architecture": "amd64",
        "config": {"Cmd": ["/busybox", "sleep", "100000"]},  # This makes it the pods' pause image too.
        "rootfs": {"type": "layers", "diff_ids": [f"sha256:{hashlib.sha256(root).hexdigest()}"]},
    }
    manifest = [{"Config": "config", "RepoTags": [IMAGE, MANUALS_IMAGE], "Layers": ["root"]}]
    described = {"config": json.dumps(config).encode(), "manifest.json": json.dumps(manifest).encode()}
    (folder / "image.tar").write_bytes(_archive({"root": root, **described}))
    bridge = {"type": "bridge", "bridge": "pods", "isDefaultGateway": True}
    bridge["ipam"] = {"type": "host-local", "subnet": PODS}
    token = secrets.token_hex(16)
    (folder / "cni").mkdir()
    for name, content in {
        "cni/pods.conflist": json.dumps({"cniVersion": "1.0.0", "name": "pods", "plugins": [bridge]}),
        "containerd.toml": CONTAINERD.format(image=IMAGE, tools=TOOLS.resolve(), folder=folder),
        "kubelet.json": json.dumps(KUBELET),
        "tokens.csv": f"{token},admin,1,system:masters\n",
        "admin.json": json.dumps(kubeconfig({"token": token}, **{"insecure-skip-tls-verify": True})),
    }.items():
        (folder / name).write_text(content)


@contextlib.contextmanager
def kubernetes():
    with daemons("kubernetes.sh", TOOLS, _configure) as (folder, _):
        yield Kubernetes(folder)


def pod_template(*folders, path=None):
    """The image is all but empty. This lends it the machine's programs, the interpreter, the checkout and `folders`."""
    programs = ("/usr", sys.base_prefix, REPOSITORY, TOOLS.resolve().parent)
    lent = dict.fromkeys(map(str, programs), True) | dict.fromkeys(map(str, folders), False)
    mounts = [{"name": f"lent-{n}", "mountPath": one, "readOnly": only} for n, (one, only) in enumerate(lent.items())]
    volumes = [{"name": mount["name"], "hostPath": {"path": mount["mountPath"]}} for mount in mounts]
    env = [{"name": "PATH", "value": path or f"{Path(sys.executable).parent}:/usr/bin"}]
    return {"spec": {"containers": [{"name": "engine", "volumeMounts": mounts, "env": env}], "volumes": volumes}}


class Kubernetes:
    def __init__(self, folder):
        self.admin = folder / "admin.json"
        self._authority = base64.b64encode((folder / "certificates/apiserver.crt").read_bytes()).decode()
        self.login = self.new_namespace("llm")

    def kubectl(self, *words, given=None):
        command = [TOOLS / "bin/kubectl", "--kubeconfig", self.admin, "--cache-dir", self.admin.with_name("cache")]
        done = subprocess.run([*command, *words], input=given, capture_output=True, text=True)
        assert not done.returncode, done.stderr
        return done.stdout

    def apply(self, namespace, *objects):
        self.kubectl("apply", "--namespace", namespace, "--filename", "-", given=yaml.safe_dump_all(objects))

    def get(self, kinds, namespace="llm"):
        return json.loads(self.kubectl("get", kinds, "--namespace", namespace, "--output", "json"))["items"]

    def new_namespace(self, name, without=None):
        """Set a namespace up as the manual says, but perhaps without a resource, and return a Connection to it."""
        page = (REPOSITORY / "docs/kubernetes.md").read_text()
        text = re.search(r"```\w*\n(apiVersion: v1\nkind: ServiceAccount.*?)```", page, re.DOTALL)[1]
        account, role, binding = yaml.safe_load_all(text.replace("namespace: llm", f"namespace: {name}"))
        role["rules"] = [rule for rule in role["rules"] if without not in rule["resources"]]
        self.apply(name, {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name}}, account, role, binding)
        wait_for(lambda: len(self.get("serviceaccounts", name)) == 2)
        return self.login_as({"token": self.token(name)}, name)

    def token(self, namespace, *options):
        return self.kubectl("create", "token", "airflow-llm", "--namespace", namespace, *options).strip()

    def login_as(self, user, namespace):
        config = kubeconfig(user, **{"certificate-authority-data": self._authority})
        return {"conn_type": "kubernetes", "extra": {"kube_config": json.dumps(config), "namespace": namespace}}

    def runtime(self, folder, **options):
        template = pod_template(folder)
        return {"kind": "kubernetes", "kubernetes_conn_id": "far", "image": IMAGE, "pod_template": template, **options}

    def places(self):
        """The names of all that tasks have made, as one text."""
        return self.kubectl("get", "jobs,pods,secrets,networkpolicies", "--all-namespaces", "--output", "name")
