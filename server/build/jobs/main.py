"""The builder process: does the one job that is in its folder."""

import os
from contextlib import suppress
from pathlib import Path

import msgspec

from duolane.backends.base import BuildRequest
from duolane.backends.catalog import SESSIONS, Catalog
from duolane.backends.inspection.layers import Outlined
from duolane.backends.steps import GeneratorRequest
from duolane.models.processing.tensor_files import load_tensors
from duolane.models.registry.store.disk import reporting_a_full_disk
from duolane.server.build.messages import (
    FAILURE_FILE,
    GENERATOR_FOLDER,
    JOB_FILE,
    RESULT_FILE,
    BuildDemo,
    BuildGenerator,
    BuiltGenerator,
    Compile,
    Examine,
    Job,
    Link,
    Outline,
    Quantize,
    Shard,
)
from duolane.server.execution.integrity import verify
from duolane.server.execution.workers.child import Failure, enter_child, from_argument


def do(job: Job, folder: Path, catalog: Catalog) -> msgspec.Struct:
    if not isinstance(job, BuildDemo):
        list(verify(Path(job.model)))  # a damaged file would pass as its own reference
    # Imported here because a job's time is mostly its imports.
    match job:
        case Link():
            from duolane.server.build.jobs.link import link

            return link(job, folder)
        case Examine():
            from duolane.server.build.jobs.examine import examine

            return examine(job, folder, catalog)
        case Compile():
            from duolane.server.build.jobs.compile import compile_plan

            return compile_plan(job, folder, catalog)
        case BuildGenerator():
            return _build_generator(job, folder / GENERATOR_FOLDER, catalog)
        case Shard():
            from duolane.server.build.jobs.shard import shard

            return shard(job, folder, catalog)
        case Outline():
            return _outline(job, folder, catalog)
        case Quantize():
            from duolane.server.build.jobs.quantize import make_variant

            return make_variant(job, folder, catalog)
        case BuildDemo():
            from duolane.server.build.jobs.demo import build_demo

            return build_demo(job, folder)


def _build_generator(job: BuildGenerator, folder: Path, catalog: Catalog) -> BuiltGenerator:
    request = GeneratorRequest(
        Path(job.model), job.device, job.context, job.cache_tokens, job.most_cache_bytes
    )
    folder.mkdir()
    return BuiltGenerator(catalog.build_generator(request, folder))


def _outline(job: Outline, folder: Path, catalog: Catalog) -> Outlined:
    from duolane.backends.inspection.outline import outline

    inputs = load_tensors(Path(job.sample)) if job.sample else {}
    shapes = {name: tensor.shape for name, tensor in inputs.items()}
    request = BuildRequest(Path(job.model), shapes, job.host_nodes, job.memory_budget_bytes)
    compiler = catalog.compiler(job.device) if job.device else None
    layers, folded = outline(request, inputs, compiler, folder, catalog.threads)
    return Outlined(job.device.backend if job.device else SESSIONS, layers, folded)


def main() -> None:
    work, described, niceness = enter_child()
    os.nice(int(niceness))
    folder, catalog = Path(work), from_argument(described, Catalog)
    job: Job = msgspec.json.decode((folder / JOB_FILE).read_bytes(), type=Job)
    try:
        with reporting_a_full_disk():
            result = do(job, folder, catalog)
            (folder / RESULT_FILE).write_bytes(msgspec.json.encode(result))
    except Exception as error:
        failure = Failure.of(error, catalog.cache_dir)
        with suppress(OSError):  # on a full disk, which the server then finds for itself
            (folder / FAILURE_FILE).write_bytes(msgspec.json.encode(failure))


if __name__ == "__main__":
    main()
