import json
import re
import tomllib

import pytest
import yaml

from duolane.backends.ort.devices import NEEDS
from duolane.models.errors import Forbidden
from duolane.server.auth.gate import Gate
from tests.deploy.chart import kserve_pod, settings_of
from tests.deploy.programs import CHART, DEPLOY, needs, output
from tests.live import assert_error, running
from tests.onnx_models import scale
from tests.uploads import with_external_data, write_files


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


def test_the_compose_file_refuses_a_rebound_name():
    service = yaml.safe_load((DEPLOY / "compose.yaml").read_text())["services"]["cpu"]
    gate = Gate(settings_of({"args": [*service["command"], "--no-auth"]}), is_loopback=False)
    for host in (b"localhost:8000", b"127.0.0.1:8000", b"cpu:8000"):
        gate.identify({b"host": host})
    with pytest.raises(Forbidden):
        gate.identify({b"host": b"rebound.example:8000"})


@pytest.mark.slow
def test_kserves_callers_cannot_download_the_model(tmp_path):
    assert settings_of(kserve_pod("m")["containers"][0]).no_downloads
    onnx_file, weights = with_external_data(scale(2))
    write_files(tmp_path / "models", {"m.onnx": onnx_file, "weights.bin": weights})
    flags = "--no-downloads", "--model-repository", "models", "--opencl-device", "none"
    with running(tmp_path / "data", *flags) as server:
        for path in ("file", "versions/1/file", "versions/1/files/weights.bin"):
            assert_error(server.get(f"/models/m/{path}"), 403, "forbidden", "--no-downloads")


def test_the_cuda_build_has_the_pinned_release_and_all_name_the_driver_that_it_needs():
    pins = (DEPLOY / "cuda-requirements.txt").read_text()
    release = re.search(
        r"^onnxruntime(==.+)", (DEPLOY.parent / "constraints.txt").read_text(), re.M
    )
    assert f"onnxruntime-gpu[cuda,cudnn]{release[1]}\n" in pins
    driver, capability, _ = NEEDS[re.search(r"nvidia-cuda-runtime==(\d+)", pins)[1]]
    for file in (CHART / "values.yaml", CHART / "templates/NOTES.txt", DEPLOY / "../docs/gpu.md"):
        assert f"driver {driver}" in file.read_text()
        assert f"compute capability {capability}" in file.read_text()
