"""The libraries of the `export` extra: whether they are there, and how they are run."""

import logging
import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType
from typing import NoReturn
from unittest import mock

from duolane.models.errors import BadModel, DuolaneError, SetupError
from duolane.models.importers.progress import ShowStep

_PACKAGES = ("torch", "transformers", "onnxscript")
_INSTALL = "pip install 'duolane[export]' (in a clone, pip install '.[export]')"


def check_installed(name: str) -> None:
    if not all(map(find_spec, _PACKAGES)):
        raise SetupError(f"Exporting {name} to ONNX needs the `export` extra: {_INSTALL}.")


@contextmanager
def libraries(name: str, show: ShowStep) -> Iterator[None]:
    """Import them, keep them off the network and quiet, and turn their failures into BadModel."""
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    os.environ["USE_HUB_KERNELS"] = "0"  # which are code from the hub
    with _offline(), _quiet():
        with show("Importing PyTorch"):
            _import()
        try:
            with mock.patch("torch.load", _refuse_pickle):
                yield
        except (DuolaneError, MemoryError):
            raise
        except ImportError as error:
            raise SetupError(f"{name} needs a package: {_cause(error)} Try {_INSTALL}.") from error
        except Exception as error:  # these libraries' exceptions share no narrower base
            raise BadModel(f"{name} cannot be exported: {_cause(error)}") from error


def _refuse_pickle(*_: object, **__: object) -> NoReturn:
    raise BadModel("The model's settings ask for a pickle, which Duolane never opens.")


def import_torchvision() -> None:
    """Also beside a build of PyTorch that it was not compiled for, such as the one for CPUs.

    Transformers and timm import it, but an export uses none of its compiled operators. Without
    them, all that fails is the module that declares their shapes.
    """
    if not find_spec("torchvision"):
        return
    try:
        import_module("torchvision")
    except RuntimeError as error:
        if "torchvision::" not in str(error):
            raise
        for name in [name for name in sys.modules if name.startswith("torchvision.")]:
            del sys.modules[name]
        shapes = "torchvision._meta_registrations"
        sys.modules[shapes] = ModuleType(shapes)
        import_module("torchvision")


def _import() -> None:
    try:
        import_torchvision()
        import transformers
        import transformers.modeling_utils
    except Exception as error:
        raise SetupError(f"Transformers cannot be imported: {_cause(error)}") from error
    if int(transformers.__version__.partition(".")[0]) < 5:
        raise SetupError(f"Transformers {transformers.__version__} is too old: {_INSTALL}.")
    transformers.logging.disable_progress_bar()


@contextmanager
def _offline() -> Iterator[None]:
    """A config can name another repository, as for a backbone, which nobody has surveyed."""
    from huggingface_hub import constants

    before, constants.HF_HUB_OFFLINE = constants.HF_HUB_OFFLINE, True
    try:
        yield
    finally:
        constants.HF_HUB_OFFLINE = before


@contextmanager
def _quiet() -> Iterator[None]:
    """They log pages when all is well. What matters in those is checked here instead."""
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(logging.NOTSET)


def _cause(error: BaseException) -> str:
    """The exporter wraps the cause in advice for its own developers."""
    while error.__cause__:
        error = error.__cause__
    return f"{type(error).__name__}: {' '.join(str(error).split()):.500}"
