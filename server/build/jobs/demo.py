"""Builds the demo's model."""

from pathlib import Path

from duolane.models.zoo.demo import trained_resnet18, untrained_resnet10
from duolane.server.build.messages import BuildDemo, Demo


def build_demo(job: BuildDemo, folder: Path) -> Demo:
    model, labels = trained_resnet18() if job.trained else untrained_resnet10()
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    return Demo(tuple(labels))
