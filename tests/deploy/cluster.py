"""Kubernetes's control plane on loopback: etcd, the API server and the workload controllers."""

import json
import os
import subprocess
from contextlib import ExitStack, contextmanager

from tests.deploy.programs import output, started
from tests.live import eventually, free_port

NAMESPACE = "serving"
PROGRAMS = ("helm", "kubectl", "etcd", "kube-apiserver", "kube-controller-manager", "openssl")


class Cluster:
    def __init__(self, config):
        # Nothing of the user's may lead these commands to another cluster.
        ours = {k: v for k, v in os.environ.items() if not k.startswith(("HELM_", "KUBE"))}
        self.env = ours | {"KUBECONFIG": str(config), "KUBECACHEDIR": str(config.parent / "cache")}

    def run(self, *command, data=None):
        return output(*command, env=self.env, input=json.dumps(data))

    def get(self, *what):
        return json.loads(self.run("kubectl", "get", *what, "--output", "json"))

    def define(self, group, kind):
        """An operator's kind. Its own schema is not here, so any content passes."""
        anything = {"type": "object", "x-kubernetes-preserve-unknown-fields": True}
        version = {"name": "v1", "served": True, "storage": True}
        definition = {
            "apiVersion": "apiextensions.k8s.io/v1",
            "kind": "CustomResourceDefinition",
            "metadata": {"name": f"{kind.lower()}s.{group}"},
            "spec": {
                "group": group,
                "scope": "Namespaced",
                "names": {"kind": kind, "plural": f"{kind.lower()}s"},
                "versions": [version | {"schema": {"openAPIV3Schema": anything}}],
            },
        }
        self.run("kubectl", "apply", "-f", "-", data=definition)
        eventually(lambda: kind in self.run("kubectl", "api-resources"))


@contextmanager
def control_plane(folder):
    """Its namespace admits only pods that meet the `restricted` security standard."""
    etcd, peer = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
    port, token = free_port(), os.urandom(16).hex()
    (folder / "tokens.csv").write_text(f"{token},admin,admin,system:masters\n")
    output("openssl", "genrsa", "-out", folder / "signing.key", "2048")
    address = {"server": f"https://127.0.0.1:{port}", "certificate-authority": "apiserver.crt"}
    context = {"cluster": "x", "user": "x", "namespace": NAMESPACE}
    config = {
        "apiVersion": "v1",
        "kind": "Config",
        "current-context": "x",
        "clusters": [{"name": "x", "cluster": address}],
        "users": [{"name": "x", "user": {"token": token}}],
        "contexts": [{"name": "x", "context": context}],
    }
    (folder / "config").write_text(json.dumps(config))
    (folder / "config").chmod(0o600)
    cluster = Cluster(folder / "config")
    with ExitStack() as stack:

        def start(command):
            return stack.enter_context(started(folder, *command.split()))

        start(f"""etcd --listen-client-urls={etcd} --advertise-client-urls={etcd}
            --listen-peer-urls={peer} --initial-advertise-peer-urls={peer}
            --initial-cluster=default={peer}""")
        api = start(f"""kube-apiserver --etcd-servers={etcd} --secure-port={port} --cert-dir=.
            --bind-address=127.0.0.1 --advertise-address=127.0.0.1 --endpoint-reconciler-type=none
            --token-auth-file=tokens.csv --authorization-mode=RBAC
            --service-cluster-ip-range=10.96.0.0/24 --service-account-issuer=https://localhost
            --service-account-key-file=signing.key
            --service-account-signing-key-file=signing.key""")

        def is_ready():
            assert api.poll() is None, (folder / "kube-apiserver.log").read_text()
            command = ["kubectl", "get", "--raw", "/readyz"]
            return not subprocess.run(command, env=cluster.env, capture_output=True).returncode

        eventually(is_ready)
        start("""kube-controller-manager --kubeconfig=config --secure-port=0 --leader-elect=false
            --controllers=deployment,replicaset,statefulset,serviceaccount,disruption""")
        cluster.run("kubectl", "create", "namespace", NAMESPACE)
        standard = "pod-security.kubernetes.io/enforce=restricted"
        cluster.run("kubectl", "label", "namespace", NAMESPACE, standard)
        eventually(lambda: cluster.get("serviceaccounts")["items"])
        yield cluster
