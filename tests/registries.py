"""Putting bytes into a registry, as an upload does."""

from contextlib import contextmanager

from duolane.models.config import ModelConfig
from duolane.models.registry.store.staging import StagedFile
from duolane.models.registry.versions import Contents


@contextmanager
def held(registry, staging, data):
    with StagedFile(staging) as file:
        file.write(data)
        blob = registry.blobs.hold(file)
    try:
        yield blob
    finally:
        registry.blobs.release(blob)


def add_version(staging, registry, name, data):
    with held(registry, staging, data) as blob:
        return registry.add(name, Contents(file=blob, config=ModelConfig()))
