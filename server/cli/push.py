"""`duolane push`: converts a model if need be, and uploads it."""

import tempfile
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from duolane.models.errors import BadConfig, BadInput
from duolane.server.cli.remote import LOCAL, CaFile, Key, Remote, Url


def push(
    name: Annotated[str, Argument(help="The model's name on the server.")],
    source: Annotated[
        str,
        Argument(
            help="An ONNX file, a zip or a folder, also one of safetensors weights; a SavedModel, "
            "Keras or TFLite model; a Triton repository; or hf:owner/name."
        ),
    ],
    url: Url = LOCAL,
    key: Key = None,
    ca_file: CaFile = None,
    config: Annotated[
        Path | None, Option(help="A JSON file. Its keys replace those found with the model.")
    ] = None,
    labels: Annotated[Path | None, Option(help="Class names, one to a line.")] = None,
    tokenizer: Annotated[Path | None, Option(help="A tokenizer.json.")] = None,
    samples: Annotated[Path | None, Option(help="Real inputs, as .npy or .npz.")] = None,
    activate: Annotated[bool, Option(help="Off, the version is staged without traffic.")] = True,
) -> None:
    """Upload a model as a new version, converting it to ONNX first if need be."""
    from duolane.models.importers import hub, local
    from duolane.models.json_text import parse_json_file
    from duolane.models.names import check_name
    from duolane.server.cli.uploader import show_step, upload

    check_name(name)
    try:
        keys = (
            parse_json_file(config.read_bytes(), str(config), BadConfig, unique_keys=True)
            if config
            else {}
        )
        if not isinstance(keys, dict):
            raise BadConfig(f"{config} must hold a JSON object.")
        with Remote(url, key, ca_file) as remote, tempfile.TemporaryDirectory() as scratch:
            remote.check_upload(name)
            if source.startswith(hub.PREFIX):
                address = source.removeprefix(hub.PREFIX)
                found = hub.import_from_hub(address, Path(scratch), show_step)
            else:
                found = local.import_path(Path(source).expanduser(), name, Path(scratch), show_step)
            if labels:
                found.config.pop("labels", None)
            found.config |= keys
            found.labels, found.tokenizer = labels or found.labels, tokenizer or found.tokenizer
            upload(remote, name, found, samples, activate, has_config=config is not None)
    except OSError as error:
        raise BadInput(f"{error.filename or source} cannot be read: {error.strerror}.") from error
