"""docs/deploy/kubernetes against a real API server and its controllers, on loopback.

There is no node, so pods are admitted but never run. KUBERNETES_CRDS names a file or folder with
the definitions of the kinds in gateway.yaml; a kind without one is skipped.
"""

import json
import os
import secrets
import socket
import subprocess
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import pytest
import yaml

from tests.support.daemon import ROOT, wait_until

FOLDER = ROOT / "docs/deploy/kubernetes"
GATEWAY = {each["kind"]: each for each in yaml.safe_load_all((FOLDER / "gateway.yaml").read_text())}
PODS = {"lorad-0", "lorad-1", "lorad-2"}
START_TIMEOUT_S = 240


def free_address() -> tuple[str, int]:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()


class Cluster:
    def __init__(self, folder: Path, stack: ExitStack) -> None:
        self.folder, self.stack = folder, stack
        self.configuration = folder / "kubeconfig"
        self.processes: dict[str, subprocess.Popen[bytes]] = {}

    def launch(self, program: str, **flags: object) -> None:
        arguments = [f"--{name.replace('_', '-')}={value}" for name, value in flags.items()]
        with open(self.folder / f"{program}.log", "w") as log:
            process = subprocess.Popen([program, *arguments], stdout=log, stderr=log)
        self.processes[program] = self.stack.enter_context(process)
        self.stack.callback(process.kill)

    def start(self) -> None:
        store, peer, server = (f"127.0.0.1:{free_address()[1]}" for _ in range(3))
        token, key = secrets.token_hex(), self.folder / "accounts.key"
        subprocess.run(["openssl", "genrsa", "-out", key], check=True, capture_output=True)
        (self.folder / "tokens").write_text(f"{token},admin,admin,system:masters\n")
        cluster = {"server": f"https://{server}", "certificate-authority": "apiserver.crt"}
        configuration = {
            "clusters": [{"name": "it", "cluster": cluster}],
            "users": [{"name": "it", "user": {"token": token}}],
            "contexts": [{"name": "it", "context": {"cluster": "it", "user": "it"}}],
            "current-context": "it",
        }
        self.configuration.write_text(json.dumps(configuration))
        self.launch(
            "etcd",
            data_dir=self.folder / "etcd",
            listen_client_urls=f"http://{store}",
            advertise_client_urls=f"http://{store}",
            listen_peer_urls=f"http://{peer}",
        )
        self.launch(
            "kube-apiserver",
            etcd_servers=f"http://{store}",
            bind_address="127.0.0.1",
            advertise_address="127.0.0.1",
            endpoint_reconciler_type="none",
            secure_port=server.partition(":")[2],
            cert_dir=self.folder,
            token_auth_file=self.folder / "tokens",
            authorization_mode="RBAC",
            service_cluster_ip_range="10.96.0.0/24",
            service_account_issuer=f"https://{server}",
            service_account_key_file=key,
            service_account_signing_key_file=key,
        )
        wait_until(lambda: not self.run("get", "--raw=/readyz").returncode, "it", START_TIMEOUT_S)
        self.launch(
            "kube-controller-manager",
            kubeconfig=self.configuration,
            controllers="statefulset,serviceaccount,disruption",
            leader_elect="false",
            secure_port=0,
        )

    def run(self, *arguments: object, text: str = "") -> subprocess.CompletedProcess[str]:
        for program, process in self.processes.items():
            assert process.poll() is None, (self.folder / f"{program}.log").read_text()[-4000:]
        command = ["kubectl", f"--kubeconfig={self.configuration}", "--namespace=lorad"]
        command += [f"--cache-dir={self.folder / 'cache'}", *map(str, arguments)]
        return subprocess.run(command, input=text, capture_output=True, text=True)

    def __call__(self, *arguments: object, text: str = "") -> str:
        """A command that has to succeed without a warning."""
        result = self.run(*arguments, text=text)
        assert (result.returncode, result.stderr) == (0, "")
        return result.stdout

    def get(self, *arguments: str) -> Any:
        return json.loads(self("get", "--output=json", *arguments))

    def selected(self, labels: dict[str, str]) -> dict[str, Any]:
        selector = ",".join(f"{name}={value}" for name, value in labels.items())
        return {pod["metadata"]["name"]: pod for pod in self.get("pods", "-l", selector)["items"]}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Cluster]:
    with ExitStack() as stack:
        running = Cluster(tmp_path_factory.mktemp("cluster"), stack)
        running.start()
        if definitions := os.environ.get("KUBERNETES_CRDS"):
            running("apply", "--server-side", "--recursive", "-f", definitions)
            running("wait", "--for=condition=Established", "crds", "--all")
        running("apply", "--validate=strict", "-k", FOLDER)
        wait_until(lambda: len(running.get("pods")["items"]) == len(PODS), "the pods")
        yield running


def ports_of(pod: Any) -> dict[str, int]:
    return {port["name"]: port["containerPort"] for port in pod["spec"]["containers"][0]["ports"]}


def test_each_pod_is_admitted_as_restricted_and_gets_its_own_volume(cluster: Cluster) -> None:
    claims = {claim["metadata"]["name"] for claim in cluster.get("pvc")["items"]}
    assert claims == {f"state-{pod}" for pod in PODS}
    pod = cluster.get("pod", "lorad-0")
    (catalog,) = [volume["configMap"] for volume in pod["spec"]["volumes"] if "configMap" in volume]
    assert "catalog.json" in cluster.get("configmap", catalog["name"])["data"]

    del pod["spec"]["securityContext"]
    pod["metadata"] = {"name": "laxer"}
    refusal = cluster.run("create", "--dry-run=server", "-f-", text=json.dumps(pod))
    assert 'violates PodSecurity "restricted' in refusal.stderr


def test_services_and_the_disruption_budget_select_the_pods(cluster: Cluster) -> None:
    headless = cluster.get("statefulset", "lorad")["spec"]["serviceName"]
    for name in ("lorad", headless):
        service = cluster.get("service", name)["spec"]
        pods = cluster.selected(service["selector"])
        assert set(pods) == PODS and service["ports"][0]["targetPort"] in ports_of(pods["lorad-0"])
    wait_until(lambda: cluster.get("pdb", "lorad")["status"]["expectedPods"] == len(PODS), "it")


def test_the_pool_selects_the_pods_and_their_port(cluster: Cluster) -> None:
    pool = GATEWAY["InferencePool"]["spec"]
    pods = cluster.selected(pool["selector"]["matchLabels"])
    assert set(pods) == PODS
    assert pool["targetPorts"] == [{"number": ports_of(pods["lorad-0"])["http"]}]


@pytest.mark.parametrize("kind", GATEWAY)
def test_the_gateways_kinds_fit_their_definitions(cluster: Cluster, kind: str) -> None:
    if kind not in [each["spec"]["names"]["kind"] for each in cluster.get("crds")["items"]]:
        pytest.skip(f"CRDS has no definition of {kind}")
    cluster("apply", "--validate=strict", "-f-", text=json.dumps(GATEWAY[kind]))
    mistyped = GATEWAY[kind] | {"spec": GATEWAY[kind]["spec"] | {"mistyped": 1}}
    refusal = cluster.run("apply", "--validate=strict", "-f-", text=json.dumps(mistyped))
    assert refusal.returncode and "mistyped" in refusal.stderr
