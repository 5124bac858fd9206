"""What a plan must answer: inputs, and ONNX Runtime's outputs for them."""

from pathlib import Path

import msgspec

from duolane.backends.base import Runner
from duolane.backends.catalog import Catalog
from duolane.backends.inspection.reference import Reference, has_low_precision, reference_for
from duolane.models.onnx_file import describe_model, read_model, read_whole_model
from duolane.models.processing.tensor_files import load_tensors, save_tensors
from duolane.models.spec import Tensors
from duolane.server.engine.job_messages import Compile
from duolane.server.jobs.sampling import made_up


def write_expectations(job: Compile, reference: Runner, folder: Path, catalog: Catalog) -> Tensors:
    """Leave in `folder` what `check_plan` reads. Returns inputs to time the plan with."""
    model = Path(job.model)
    proto = read_model(model)
    if job.sample:
        inputs = load_tensors(Path(job.sample))
    else:
        inputs = made_up(describe_model(proto), reference, [job.shapes])(0)
    save_tensors(folder / "inputs.npz", inputs)
    if has_low_precision(proto):
        expected = reference_for(read_whole_model(model), inputs, catalog.threads)
    else:
        expected = Reference(reference.run(inputs), {})
    del proto
    save_tensors(folder / "outputs.npz", expected.outputs)
    (folder / "slack.json").write_bytes(msgspec.json.encode(expected.slack))
    return inputs
