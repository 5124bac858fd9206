"""There is no node, so pods are made and admitted, but stay pending."""

import pytest

from tests.deploy.chart import EVERYTHING, FROM_GIT, S3, SHARDED, kserve_pod, render
from tests.deploy.cluster import PROGRAMS, control_plane
from tests.deploy.programs import CHART, needs
from tests.live import eventually

pytestmark = [needs("test-helm", *PROGRAMS), pytest.mark.slow]


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with control_plane(tmp_path_factory.mktemp("cluster")) as cluster:
        for kind in ("ServiceMonitor", "PrometheusRule"):
            cluster.define("monitoring.coreos.com", kind)
        yield cluster


def deploy(cluster, release, values):
    return cluster.run("helm", "upgrade", "--install", release, CHART, "-f", "-", data=values)


def owned(cluster, release, kinds="pods"):
    return cluster.get(kinds, "-l", f"app.kubernetes.io/instance={release}")["items"]


def admit(cluster, pod):
    cluster.run("kubectl", "create", "--dry-run=server", "--validate=strict", "-f", "-", data=pod)


def test_a_release_grows_from_one_replica_to_everything_and_back_with_the_same_keys(cluster):
    assert "get secret duolane-keys" in deploy(cluster, "duolane", {})
    assert len(eventually(lambda: owned(cluster, "duolane"))) == 1
    keys = cluster.get("secret", "duolane-keys")["data"]

    with pytest.raises(AssertionError, match="need a shared store"):
        deploy(cluster, "duolane", {"replicaCount": 3})
    deploy(cluster, "duolane", S3 | {"replicaCount": 3})
    eventually(lambda: len(owned(cluster, "duolane")) >= 3)
    eventually(lambda: cluster.get("pdb", "duolane")["status"]["expectedPods"] == 3)

    deploy(cluster, "duolane", EVERYTHING)
    eventually(lambda: "nvidia.com/gpu" in str(owned(cluster, "duolane")))
    assert cluster.get("deployment", "duolane")["spec"]["replicas"] == 3
    assert len(owned(cluster, "duolane", "hpa,ingress,servicemonitor,prometheusrule")) == 4
    assert cluster.get("secret", "duolane-keys")["data"] == keys

    cluster.run("helm", "rollback", "duolane", "1")
    assert cluster.get("deployment", "duolane")["spec"]["strategy"] == {"type": "Recreate"}
    cluster.run("helm", "uninstall", "duolane")
    [left] = owned(cluster, "duolane", "deployments,services,secrets,pvc")
    assert left["kind"] == "PersistentVolumeClaim"


def test_a_release_with_the_longest_name_serves_a_repository(cluster):
    release = "a" * 53
    values = FROM_GIT | {"replicaCount": 2, "grafanaDashboard": {"enabled": True}}
    deploy(cluster, release, values | {"service": {"grpcPort": 0}, "auth": {"disabled": True}})
    eventually(lambda: len(owned(cluster, release)) == 2)


def test_a_sharded_group_s_pods_are_admitted_and_its_key_outlasts_an_upgrade(cluster):
    release = "b" * 53
    deploy(cluster, release, SHARDED)
    eventually(lambda: len(owned(cluster, release)) == 3)
    assert len(owned(cluster, release, "networkpolicies")) == 2
    secrets = [each["data"] for each in owned(cluster, release, "secrets")]
    deploy(cluster, release, {"shards": {"hosts": 3}})
    assert [each["data"] for each in owned(cluster, release, "secrets")] == secrets


def test_the_test_pod_and_kserves_are_admitted_and_a_root_one_is_not(cluster):
    pod = render()["Pod"]
    del pod["metadata"]["namespace"]
    admit(cluster, pod)
    admit(cluster, pod | {"spec": kserve_pod("m")})
    pod["spec"]["securityContext"] = {"runAsUser": 0}
    with pytest.raises(AssertionError, match="violates PodSecurity"):
        admit(cluster, pod)
