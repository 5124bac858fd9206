"""Runs integer networks on the engine, and compares them with the NumPy reference."""

from contextlib import closing

import numpy as np

from duolane.backends.overlay.compiler.pipeline import compile_network
from duolane.backends.overlay.reference import evaluate
from duolane.backends.overlay.runtime.engine import OverlayEngine
from duolane.backends.overlay.runtime.runner import LoadedProgram
from duolane.backends.overlay.source import engine_source
from tests.backends.overlay.networks import images_for


class Rig:
    def __init__(self, driver, prefix=""):
        self.driver, self._prefix, self._engines = driver, prefix, {}

    def binary(self, design):
        return self.driver.compile(self._prefix + engine_source(design))

    def engine(self, design):
        if design not in self._engines:
            self._engines[design] = OverlayEngine(self.driver, self.binary(design), design)
        return self._engines[design]

    def run(self, program, inputs):
        with closing(LoadedProgram(self.engine(program.design), program)) as resident:
            for _ in resident.fill(program.weights):
                pass
            return resident.run(inputs)

    def check(self, network, design, schedule="latency", images=1, inputs=None):
        """Assert that every byte agrees, and return the program."""
        program = compile_network(network, design, schedule, images)
        inputs = inputs or images_for(network, images)
        np.testing.assert_equal(self.run(program, inputs), evaluate(network, inputs))
        return program
