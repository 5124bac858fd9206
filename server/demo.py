"""`duolane serve --demo`: a model, and requests that show each lane at work."""

import asyncio
import logging
import math
import shlex
import time
from importlib import resources
from pathlib import Path

from duolane.models.bundle import Bundle
from duolane.models.config import ImageConfig, ModelConfig
from duolane.models.errors import NotFound
from duolane.models.processing.media import Images
from duolane.models.registry.store.staging import StagedFile
from duolane.server.build.builder import Builder
from duolane.server.build.messages import BuildDemo, Demo
from duolane.server.config.data_folder import DataFolder
from duolane.server.deployments.loaded_model import Deployment
from duolane.server.deployments.versions.control import ModelControl
from duolane.server.deployments.versions.index import VersionIndex
from duolane.server.deployments.versions.states import VersionEntry
from duolane.server.protocols.openapi.examples import DEMO_SUFFIX, TRAINED_DEMO, UNTRAINED_DEMO
from duolane.server.scheduling.policy import tight_below_ns

PHOTO = Path(str(resources.files("duolane.models.zoo") / "cat.jpg"))
LOOSE_RUNS = 40

# What timm does to a picture for the demo's weights.
IMAGE = ImageConfig(
    resize=235,
    resample="bicubic",
    mean=(0.485, 0.456, 0.406),
    std=(0.229, 0.224, 0.225),
    convert="pillow",
)

log = logging.getLogger(__name__)


async def serve_demo(
    index: VersionIndex, control: ModelControl, builder: Builder, folder: DataFolder, url: str
) -> str:
    """Load the demo's model, and return what to show the user."""
    try:
        name, built = TRAINED_DEMO, folder.cache / "demo" / "trained"
        if not built.exists():
            log.info("Downloading ResNet-18 (47 MB) from huggingface.co.")
        demo = await builder.run(BuildDemo(trained=True), built, Demo)
    except NotFound as error:
        log.warning("%s", error)
        log.warning("Serving a small built-in model instead. It is untrained: ignore its labels.")
        name, built = UNTRAINED_DEMO, folder.cache / "demo" / "untrained"
        demo = await builder.run(BuildDemo(trained=False), built, Demo)

    config = ModelConfig(image=IMAGE, labels=demo.labels)
    with StagedFile(folder.staging) as file:
        await asyncio.to_thread(lambda: file.write((built / "model.onnx").read_bytes()))
        if (newest := index.newest(name)) and not _is_demo(newest, file.sha256, config):
            name += DEMO_SUFFIX  # the user's own model keeps its name and its traffic
        if name not in index.models:
            log.info("Checking %s, compiling it for OpenCL and timing both lanes.", name)
        entry, _ = await control.upload(name, Bundle(file, config=config))
    assert entry.deployment
    return _examples(entry.deployment, name, url)


def _is_demo(entry: VersionEntry, sha256: str, config: ModelConfig) -> bool:
    return (entry.version.contents.file, entry.version.contents.config) == (sha256, config)


def _examples(deployment: Deployment, name: str, url: str) -> str:
    photo, decodes_ms = PHOTO.read_bytes(), []
    for _ in range(3):
        started_s = time.perf_counter()
        inputs = deployment.interpreter.reader(Images([photo])).read(photo).inputs
        decodes_ms.append((time.perf_counter() - started_s) * 1000)
    targets = {target.worker.mode: target for target in deployment.route(inputs)[0].targets}
    latency_ms = targets["latency"].costs.profiled_ns(1) / 1e6
    throughput_ms = targets["throughput"].costs.profiled_ns(1) / 1e6

    tight_ms = math.ceil(tight_below_ns(targets["throughput"], 1) / 1e6) - 1
    tight = f"deadline_ms={tight_ms}"
    if tight_ms < (comfortable_ms := math.ceil(1.5 * (latency_ms + min(decodes_ms)))):
        # On a fast GPU, every deadline that leaves time to decode a photo counts as loose.
        tight = f"deadline_ms={comfortable_ms}&mode=latency"
    loose_ms = math.ceil(LOOSE_RUNS * (throughput_ms + min(decodes_ms)))
    least_ms = min(target.costs.least_ns(1) for target in targets.values()) / 1e6
    impossible_ms = max(1, int(least_ms / 4))
    first, second = (targets[mode].device.backend for mode in ("latency", "throughput"))

    def curl(query: str) -> str:
        address = shlex.quote(f"{url}/models/{name}/predict?{query}")
        return f"curl --data-binary {shlex.quote(f'@{PHOTO}')} {address}"

    return f"""
{name} is ready. Try it from another terminal, or on the dashboard at {url}/

# A tight deadline takes the latency lane: {first}, {latency_ms:.1f} ms
{curl(tight)}

# A loose one takes the throughput lane: {second}, {throughput_ms:.1f} ms
{curl(f"deadline_ms={loose_ms}")}

# An impossible one is refused at once, with the fastest time on offer
{curl(f"deadline_ms={impossible_ms}")}
"""
