"""Runs a test's net on the OpenCL engine and on ONNX Runtime."""

import tempfile
from contextlib import closing
from copy import copy
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import onnx

from duolane.backends.base import BuildRequest, load_now
from duolane.backends.opencl.backend import OpenCLBackend
from duolane.backends.opencl.devices import gpu_target
from duolane.backends.ort.session import open_session
from duolane.models.spec import Tensors
from tests.backends.graphs import Net


@dataclass(frozen=True)
class Engine:
    backend: OpenCLBackend
    scratch: Path

    def posing_as(self, kernels: str) -> "Engine":
        """The same device, given the kernels that another would get. See `pytest --kernels`."""
        own = self.backend.target
        backend = copy(self.backend)
        backend.target = {
            "native": own,
            "avx2": replace(own, lanes=8, registers=16, features=()),
            "arm": replace(own, lanes=4, registers=32, features=(), host_threads=False),
            "gpu": replace(gpu_target(backend.driver.device), abilities=own.abilities),
        }[kernels]
        if kernels == "gpu":
            backend.driver = copy(backend.driver)
            backend.driver.is_host = False
        return replace(self, backend=backend)

    def build(self, net: Net, *outputs: str, **settings: object) -> Path:
        folder = Path(tempfile.mkdtemp(dir=self.scratch))
        onnx.save(net.model(*outputs), path := folder.with_suffix(".onnx"))
        self.backend.build(BuildRequest(path, net.shapes, **settings), folder)
        return folder

    def check(self, net: Net, *outputs: str, **settings: object) -> Path:
        """Assert that every output agrees with ONNX Runtime's. Returns the built folder."""
        folder = self.build(net, *outputs, **settings)
        expected = reference(net, *outputs)
        with closing(load_now(self.backend, folder)) as runner:
            # The second run meets the arena as the first left it, and not full of zeros.
            for _ in range(2):
                assert_agree(runner.run(net.feeds), expected)
        return folder


def reference(net: Net, *outputs: str) -> Tensors:
    session = open_session(net.model(*outputs).SerializeToString(), threads=1)
    names = [output.name for output in session.get_outputs()]
    return dict(zip(names, session.run(names, net.feeds), strict=True))


def assert_agree(actual: Tensors, expected: Tensors) -> None:
    assert actual.keys() == expected.keys()
    for name, wanted in expected.items():
        finite = wanted[np.isfinite(wanted)]
        tolerance = 3e-5 * np.abs(finite).max(initial=0) if wanted.dtype.kind == "f" else 0
        np.testing.assert_allclose(
            actual[name], wanted, rtol=0, atol=tolerance, err_msg=name, strict=True
        )
