"""Runs a model on the hybrid backend and on ONNX Runtime alone."""

from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from tempfile import mkdtemp

import onnx

from duolane.backends.base import BuildReport, BuildRequest, load_now
from duolane.backends.hybrid import HybridBackend
from duolane.backends.ort.cpu import CpuBackend
from duolane.models.spec import Tensors
from tests.backends.engine import assert_agree


@dataclass(frozen=True)
class Built:
    report: BuildReport
    folder: Path

    @property
    def sides(self) -> list[str]:
        """Where each part of a divided model runs."""
        parts = sorted(self.folder.glob("[0-9]*"))
        return ["device" if path.is_dir() else "host" for path in parts]


@dataclass(frozen=True)
class Hybrid:
    backend: HybridBackend
    scratch: Path

    def check(self, model: onnx.ModelProto, feeds: Tensors, **settings: object) -> Built:
        """Assert that every output agrees with ONNX Runtime's."""
        folder = Path(mkdtemp(dir=self.scratch))
        onnx.save(model, path := folder.with_suffix(".onnx"))
        shapes = {name: value.shape for name, value in feeds.items()}
        report = self.backend.build(BuildRequest(path, shapes, **settings), folder)
        with closing(load_now(CpuBackend(threads=2), path)) as runner:
            expected = runner.run(feeds)
        path.unlink()
        with closing(load_now(self.backend, folder)) as runner:
            for _ in range(2):
                assert_agree(runner.run(feeds), expected)
        return Built(report, folder)
