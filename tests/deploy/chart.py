"""The chart, rendered."""

import json

import yaml
from typer.main import get_command

from duolane.server.cli.main import app
from duolane.server.config import read_settings
from tests.deploy.programs import CHART, DEPLOY, output

S3 = {"s3": {"url": "s3://models/live"}}
SHARDED = {"shards": {"hosts": 2}}
FROM_GIT = {"modelRepository": {"volume": {"emptyDir": {}}, "path": "onnx"}, "readOnly": True}
EVERYTHING = {
    "s3": S3["s3"] | {"endpoint": "http://s3:8333", "region": "eu-west-1", "existingSecret": "s3"},
    "settings": {"max-queue": 2_000_000, "log-requests": True, "demo": False, "tune-s": 0},
    "tls": {"existingSecret": "certificate"},
    "gpu": {"count": 2, "memoryBudgetMib": 12_000},
    "fpga": {"count": 1, "resourceName": "example.com/fpga", "overlayBinary": "/cards/a.aocx"},
    "ingress": {"enabled": True, "className": "x", "hosts": ["ai.example"], "tlsSecret": "edge"},
    "autoscaling": {"enabled": True, "targetCpuPercent": 80},
    "serviceMonitor": {"enabled": True, "labels": {"release": "prometheus"}},
    "prometheusRule": {"enabled": True},
    "grafanaDashboard": {"enabled": True},
    "livenessProbe": {"timeoutSeconds": 9},
    "podLabels": {"team": "vision"},
    "tolerations": [{"key": "nvidia.com/gpu", "operator": "Exists"}],
    "extraEnv": [{"name": "OTEL_SERVICE_NAME", "value": "vision"}],
    "extraVolumes": [{"name": "cards", "configMap": {"name": "cards"}}],
    "extraVolumeMounts": [{"name": "cards", "mountPath": "/cards"}],
}


def render_all(values):
    text = output("helm", "template", "duolane", CHART, "-f", "-", input=json.dumps(values))
    return [*filter(None, yaml.safe_load_all(text))]


def render(values=None):
    """Its objects, by kind."""
    return {found["kind"]: found for found in render_all(values or {})}


def pod_of(objects):
    return objects["Deployment"]["spec"]["template"]["spec"]


def kserve_pod(name):
    text = (DEPLOY / "kserve" / "runtime.yaml").read_text().replace("{{.Name}}", name)
    return {key: yaml.safe_load(text)["spec"][key] for key in ("containers", "volumes")}


def settings_of(container):
    """What the real command line makes of a container's arguments."""
    command, *flags = container["args"]
    return read_settings(**get_command(app).commands[command].make_context(command, flags).params)
