import json
import tomllib

import yaml

from tests.deploy.chart import kserve_pod, settings_of
from tests.deploy.programs import CHART, DEPLOY, needs, output


def test_everything_names_the_packages_version():
    version = tomllib.loads((DEPLOY.parent / "pyproject.toml").read_text())["project"]["version"]
    assert yaml.safe_load((CHART / "Chart.yaml").read_text())["appVersion"] == version
    for name in ("compose.yaml", "kserve/runtime.yaml"):
        assert f"image: duolane:{version}" in (DEPLOY / name).read_text()


def test_kserves_arguments_are_the_servers_and_its_probe_finds_the_port():
    [container] = kserve_pod("m")["containers"]
    settings = settings_of(container)
    assert settings.read_only and str(settings.model_repository) == "/mnt/models"
    assert settings.port == container["readinessProbe"]["httpGet"]["port"]


@needs("test-helm", "docker-compose")
def test_compose_reads_its_file_and_publishes_only_on_loopback():
    command = ["-f", DEPLOY / "compose.yaml", "--profile", "cuda", "config", "--format", "json"]
    services = json.loads(output("docker-compose", *command))["services"]
    assert services.keys() == {"cpu", "cuda"}
    for service in services.values():
        assert {port["host_ip"] for port in service["ports"]} == {"127.0.0.1"}
        assert f" AS {service['build']['target']}\n" in (DEPLOY / "Dockerfile").read_text()
        assert settings_of({"args": service["command"]}).demo


def test_kserves_probe_has_the_period_that_knative_asks_for_beside_a_timeout():
    [container] = kserve_pod("m")["containers"]
    probe = container["readinessProbe"]
    assert min(probe[key] for key in ("periodSeconds", "timeoutSeconds", "failureThreshold")) >= 1
