"""ONNX's node tests: one for each operator, or with --exhaustive all of them."""

from random import Random

from tests.backends.engine import Engine
from tests.backends.opencl import operator_docs
from tests.backends.opencl.conformance import CLAIMED, all_cases, failures


def test_no_case_that_the_compiler_accepts_fails(engine: Engine, exhaustive: bool) -> None:
    cases = [case for case in all_cases() if not case.declined]
    if not exhaustive:
        cases = list({case.op: case for case in Random(0).sample(cases, len(cases))}.values())
    assert len(cases) > 0.9 * len(CLAIMED)
    assert failures(cases, engine) == {}


def test_the_manual_is_current() -> None:
    assert operator_docs.PATH.read_text() == operator_docs.page(failed=()), "Run make conformance."
