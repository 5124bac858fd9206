import json
from base64 import b64decode
from pathlib import Path

import pytest
import yaml

from tests.deploy.chart import (
    EVERYTHING,
    FROM_GIT,
    S3,
    SHARDED,
    pod_of,
    render,
    render_all,
    settings_of,
)
from tests.deploy.programs import CHART, needs, output

pytestmark = needs("test-helm", "helm")


@pytest.fixture(scope="module")
def default():
    return render()


@pytest.fixture(scope="module")
def full():
    return render(EVERYTHING)


@pytest.mark.parametrize("values", [{}, EVERYTHING, FROM_GIT, SHARDED])
def test_helm_finds_nothing_to_lint(values):
    output("helm", "lint", "--strict", CHART, "-f", "-", input=json.dumps(values))


def test_by_default_one_replica_has_keys_and_a_claim(default):
    pod = pod_of(default)
    [container] = pod["containers"]
    assert settings_of(container).api_keys == Path("/etc/duolane/keys/keys")
    secret = {name: b64decode(text).decode() for name, text in default["Secret"]["data"].items()}
    assert f"admin {secret['admin-key']}\n" in secret["keys"]
    assert len(set(secret.values())) == 4 and render()["Secret"] != default["Secret"]
    claim = default["PersistentVolumeClaim"]["metadata"]["name"]
    assert {"name": "data", "persistentVolumeClaim": {"claimName": claim}} in pod["volumes"]
    assert default["Deployment"]["spec"]["strategy"] == {"type": "Recreate"}
    assert container["securityContext"]["readOnlyRootFilesystem"]
    assert pod["enableServiceLinks"] is False
    assert "PodDisruptionBudget" not in default


def test_the_grace_period_outlasts_the_delays_and_the_drain():
    pod = pod_of(render({"shutdown": {"preStopSeconds": 15, "drainSeconds": 100}}))
    [container] = pod["containers"]
    settings = settings_of(container)
    assert container["lifecycle"]["preStop"]["exec"]["command"] == ["sleep", "15"]
    assert settings.shutdown_timeout_s == 100
    assert pod["terminationGracePeriodSeconds"] >= 15 + settings.shutdown_delay_s + 100 + 5


def test_values_become_flags_that_the_server_takes(full):
    [container] = pod_of(full)["containers"]
    settings = settings_of(container)
    assert (settings.max_queue, settings.tune_s) == (2_000_000, 0)
    assert settings.log_requests and not settings.demo and settings.log_format == "json"
    assert settings.store == "s3://models/live" and "ai.example" in settings.allowed_hosts
    assert settings.overlay_binary == Path("/cards/a.aocx")
    probes = [container[f"{kind}Probe"] for kind in ("startup", "readiness", "liveness")]
    assert settings.tls_cert and {probe["httpGet"]["scheme"] for probe in probes} == {"HTTPS"}
    assert probes[2]["timeoutSeconds"] == 9


def test_cards_join_the_limits_and_an_nvidia_one_picks_the_cuda_image(default, full):
    [container] = pod_of(full)["containers"]
    cards = {"nvidia.com/gpu": 2, "example.com/fpga": 1}
    assert container["resources"]["limits"] == {"cpu": 2, "memory": "4Gi"} | cards
    assert container["image"] == pod_of(default)["containers"][0]["image"] + "-cuda"


def test_a_pod_that_is_given_an_nvidia_gpu_must_be_able_to_use_it(default, full):
    others = render({"gpu": {"count": 1, "resourceName": "amd.com/gpu"}})
    excused = render({"gpu": {"count": 1}, "settings": {"cuda": "none"}})
    found = [
        settings_of(pod_of(each)["containers"][0]) for each in (full, default, others, excused)
    ]
    assert [settings.cuda for settings in found] == ["required", "auto", "auto", "none"]
    assert [settings.gpu_memory_budget_mib for settings in found] == [12_000, None, None, None]


def test_the_autoscaler_owns_the_count_and_follows_deadline_pressure(full):
    assert "replicas" not in full["Deployment"]["spec"]
    assert full["HorizontalPodAutoscaler"]["spec"]["metrics"][0]["pods"] == {
        "metric": {"name": "duolane_deadline_pressure"},
        "target": {"type": "AverageValue", "averageValue": "700m"},
    }


def test_prometheus_finds_the_service_and_has_a_key_the_rules_and_the_dashboard(full):
    monitor, service, secret = full["ServiceMonitor"]["spec"], full["Service"], full["Secret"]
    assert monitor["selector"]["matchLabels"].items() <= service["metadata"]["labels"].items()
    assert service["metadata"]["labels"][monitor["jobLabel"]] == "duolane"
    [endpoint] = monitor["endpoints"]
    assert endpoint["port"] in [port["name"] for port in service["spec"]["ports"]]
    key = endpoint["authorization"]["credentials"]
    assert key["name"] == secret["metadata"]["name"] and key["key"] in secret["data"]
    rules = yaml.safe_load((CHART / "files" / "alerts.yaml").read_text())
    assert full["PrometheusRule"]["spec"] == rules
    assert json.loads(full["ConfigMap"]["data"]["duolane.json"])["panels"]


def test_the_test_pod_gets_no_traffic(default):
    selector = default["Service"]["spec"]["selector"].items()
    assert selector <= default["Deployment"]["spec"]["template"]["metadata"]["labels"].items()
    assert not selector <= default["Pod"]["metadata"]["labels"].items()


@pytest.mark.parametrize("shared", [S3, FROM_GIT])
def test_replicas_that_share_their_models_need_no_claim(shared):
    objects = render(shared | {"replicaCount": 3})
    assert "PersistentVolumeClaim" not in objects and "PodDisruptionBudget" in objects
    assert objects["Deployment"]["spec"]["strategy"]["rollingUpdate"]["maxUnavailable"] == 0
    assert {"name": "data", "emptyDir": {}} in pod_of(objects)["volumes"]


def test_keys_may_be_the_users_own_or_none():
    own, none = render({"auth": {"existingSecret": "mine"}}), render({"auth": {"disabled": True}})
    assert "Secret" not in own | none
    assert "mine" in [v["secret"]["secretName"] for v in pod_of(own)["volumes"] if "secret" in v]
    assert settings_of(pod_of(none)["containers"][0]).no_auth


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"replicaCount": 2}, "need a shared store"),
        ({"autoscaling": {"enabled": True}}, "need a shared store"),
        (FROM_GIT | {"readOnly": False, "replicaCount": 2}, "need a shared store"),
        ({"auth": {"disabled": True, "existingSecret": "x"}}, "not both"),
        ({"fpga": {"count": 1}}, "fpga.resourceName"),
        ({"ingress": {"enabled": True}}, "ingress.hosts"),
        ({"autoscaling": {"minReplicas": 11}}, "maxReplicas"),
        ({"replicas": 2}, "'replicas' not allowed"),
        ({"s3": {"url": "https://bucket"}}, "/s3/url"),
        ({"settings": {"no-auth": True}}, "no-auth"),
        ({"autoscaling": {"targetPressure": "0.0"}}, "targetPressure"),
    ],
)
def test_values_that_cannot_work_are_refused(values, message):
    with pytest.raises(AssertionError, match=message):
        render(values)


def test_a_sharded_group_s_hosts_are_its_pods_and_ssh_takes_its_key(default, tmp_path):
    objects = render_all(SHARDED)
    by_kind = {each["kind"]: each for each in objects}
    name, spec = (by_kind["StatefulSet"][key] for key in ("metadata", "spec"))
    hosts = [f"{name['name']}-{number}.{spec['serviceName']}" for number in range(spec["replicas"])]
    assert settings_of(pod_of(by_kind)["containers"][0]).hosts == hosts and len(hosts) == 2
    [key] = [each["data"]["key"] for each in objects if "key" in each.get("data", ())]
    (tmp_path / "key").write_bytes(b64decode(key))
    (tmp_path / "key").chmod(0o600)
    assert output("ssh-keygen", "-y", "-f", tmp_path / "key").startswith("ecdsa")
    assert not {"StatefulSet", "NetworkPolicy"} & default.keys()
    with pytest.raises(AssertionError, match="belong to one server"):
        render(SHARDED | S3 | {"replicaCount": 2})


def test_only_the_group_may_reach_any_port_but_the_server_s_own():
    objects = render_all(SHARDED)
    labels = {
        each["kind"]: each["spec"]["template"]["metadata"]["labels"]
        for each in objects
        if each["kind"] in ("Deployment", "StatefulSet")
    }
    server, rank = labels["Deployment"], labels["StatefulSet"]

    def selects(selector, pod):
        return selector["podSelector"]["matchLabels"].items() <= pod.items()

    def is_open(source, target, port):
        policies = [each["spec"] for each in objects if each["kind"] == "NetworkPolicy"]
        [rules] = [policy["ingress"] for policy in policies if selects(policy, target)]
        return any(
            ("from" not in rule or any(selects(peer, source) for peer in rule["from"]))
            and ("ports" not in rule or port in [each["port"] for each in rule["ports"]])
            for rule in rules
        )

    assert is_open(server, rank, 2222) and is_open(rank, server, 40000) and is_open(rank, rank, 1)
    for stranger in ({}, rank | {"app.kubernetes.io/instance": "another"}):
        assert is_open(stranger, server, 8000) and is_open(stranger, server, 8001)
        assert not (is_open(stranger, server, 40000) or is_open(stranger, rank, 2222))
