"""TensorFlow's formats, converted on the user's machine and compared with the original."""

import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from duolane.models.errors import BadModel, SetupError
from duolane.models.importers.source import Source
from duolane.models.onnx_file import describe_model, read_model
from duolane.models.processing.compare import difference
from duolane.models.processing.synthetic import INTEGER_RANGES, guess_shapes, synthesise
from duolane.models.spec import ModelSpec, Tensors

OPSET = 17
SIGNATURE = "serving_default"

# Of the trial inputs. A model that takes raw pixels barely responds to small ones.
MAGNITUDES = (1, 100, 0.1)

Run = Callable[[Tensors], Tensors]


def from_saved_model(folder: Path, scratch: Path) -> Source:
    tf = _tensorflow()
    with _reading(folder):
        loaded = tf.saved_model.load(str(folder))
    if SIGNATURE not in loaded.signatures:
        raise BadModel(f"{folder} has no signature {SIGNATURE}, only {list(loaded.signatures)}.")

    def run(inputs: Tensors) -> Tensors:
        outputs = loaded.signatures[SIGNATURE](**{k: tf.constant(x) for k, x in inputs.items()})
        return {name: np.asarray(output) for name, output in outputs.items()}

    return _convert(scratch, run, "--saved-model", str(folder), "--signature_def", SIGNATURE)


def from_keras(file: Path, scratch: Path) -> Source:
    tf = _tensorflow()
    saved = scratch / "saved_model"
    with _reading(file):
        model = tf.keras.models.load_model(file, compile=False, safe_mode=True)
        specs = [tf.TensorSpec(x.shape, x.dtype, x.name) for x in model.inputs]
        # A Sequential model gives its output no name.
        names = getattr(model, "output_names", None) or ["output"]

        def call(*tensors: Any) -> dict[str, Any]:
            inputs = tf.nest.pack_sequence_as(getattr(model, "input", tensors[0]), tensors)
            return dict(zip(names, tf.nest.flatten(model(inputs, training=False)), strict=True))

        archive = tf.keras.export.ExportArchive()
        archive.track(model)
        archive.add_endpoint(SIGNATURE, call, input_signature=specs)
        archive.write_out(str(saved), verbose=False)

    def run(inputs: Tensors) -> Tensors:
        # The export may have changed the case of a name.
        lowered = {name.lower(): tensor for name, tensor in inputs.items()}
        outputs = call(*(tf.constant(lowered[spec.name.lower()]) for spec in specs))
        return {name: np.asarray(output) for name, output in outputs.items()}

    return _convert(scratch, run, "--saved-model", str(saved), "--signature_def", SIGNATURE)


def from_tflite(file: Path, scratch: Path) -> Source:
    tf = _tensorflow()
    with _reading(file):
        interpreter = tf.lite.Interpreter(str(file))

    def run(inputs: Tensors) -> Tensors:
        places = {detail["name"]: detail["index"] for detail in interpreter.get_input_details()}
        for name, tensor in inputs.items():
            interpreter.resize_tensor_input(places[name], tensor.shape)
        interpreter.allocate_tensors()
        for name, tensor in inputs.items():
            interpreter.set_tensor(places[name], tensor)
        interpreter.invoke()
        details = interpreter.get_output_details()
        return {detail["name"]: interpreter.get_tensor(detail["index"]) for detail in details}

    return _convert(scratch, run, "--tflite", str(file))


def compare(model: Path, original: Run) -> str:
    """A note on how closely the converted model matches the original. Raises if it does not."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # read at import
    import onnxruntime

    spec, largest, trials = describe_model(read_model(model)), 0.0, 0
    for inputs, expected in _trials(spec, original):
        try:
            session = onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])
            outputs = session.run(None, inputs)
        except Exception as error:  # ONNX Runtime's exceptions share no narrower base
            raise BadModel(f"The converted model does not run: {error}") from error
        actual = {tensor.name: output for tensor, output in zip(spec.outputs, outputs, strict=True)}
        if problem := difference(expected, actual):
            raise BadModel(f"The converted model differs from the original: {problem}.")
        gaps = (np.abs(actual[k] - x) for k, x in expected.items() if x.dtype.kind == "f")
        largest = max([largest, *(float(np.nan_to_num(gap).max(initial=0)) for gap in gaps)])
        trials += 1
    return f"It agrees with the original on {trials} random inputs, to within {largest:.1e}."


def _trials(spec: ModelSpec, original: Run) -> list[tuple[Tensors, Tensors]]:
    """Inputs that the original runs on, each with its outputs."""
    failures = []
    for shapes in guess_shapes(spec, {}):
        for integers in INTEGER_RANGES:
            trials = [
                {
                    name: np.asarray(x * magnitude, x.dtype) if x.dtype.kind == "f" else x
                    for name, x in synthesise(spec, shapes, integers, seed).items()
                }
                for seed, magnitude in enumerate(MAGNITUDES)
            ]
            try:
                return [(inputs, _as_text(original(inputs))) for inputs in trials]
            except Exception as error:
                failures.append(error)
    raise BadModel(
        f"No input could be made up to compare the conversion on: {failures[0]!r:.500}. "
        "Convert it with tf2onnx, check it on your own data, and push the ONNX file."
    )


def _as_text(outputs: Tensors) -> Tensors:
    """TensorFlow's strings are bytes, and ONNX Runtime's are not."""
    decode = np.vectorize(bytes.decode, otypes=[object])
    return {name: decode(x) if x.dtype.kind in "OS" else x for name, x in outputs.items()}


def _convert(scratch: Path, original: Run, *arguments: str) -> Source:
    # tf2onnx offers SavedModels only as a command, and logs pages when all is well.
    model = scratch / "model.onnx"
    command = [sys.executable, "-P", "-m", "tf2onnx.convert", *arguments]
    done = subprocess.run(
        [*command, "--opset", str(OPSET), "--output", model], capture_output=True, text=True
    )
    lines = done.stderr.splitlines()
    unsupported = [line for line in lines if "Unsupported ops" in line]
    if done.returncode or unsupported:
        cause = (unsupported or lines or [f"exit status {done.returncode}"])[-1]
        raise BadModel(f"tf2onnx cannot convert the model: {cause}")
    return Source(model, notes=[f"Converted to ONNX with tf2onnx. {compare(model, original)}"])


def _tensorflow() -> Any:
    if not (find_spec("tensorflow") and find_spec("tf2onnx")):
        raise SetupError(
            "Converting a TensorFlow, Keras or TFLite model needs the `tensorflow` extra: "
            "in a clone, pip install '.[tensorflow]'."
        )
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")  # which announces itself at any level
    os.environ["KERAS_BACKEND"] = "tensorflow"
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # tf2onnx may import ONNX Runtime
    import tensorflow

    return tensorflow


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # TensorFlow's exceptions share no narrower base
        raise BadModel(f"TensorFlow cannot read {path}: {error!s:.600}") from error
