"""How a kernel turns a tensor's elements into real values and back, as OpenCL C."""

from dataclasses import dataclass

from duolane.backends.graph.formulas import literal, scaled
from duolane.backends.graph.ir import HALVES, Graph, Quantization


@dataclass(frozen=True, slots=True)
class Coding:
    """`function` is one of the prelude's loads or stores, and `place` its arguments."""

    quantization: Quantization | None = None

    def read(self, function: str, place: str) -> str:
        if not (known := self.quantization):
            return f"{function}({place})"
        if known == HALVES:
            return f"{function}_halves({place})"
        return f"dequantize({function}_bytes({place}), {literal(known.scale)}, {known.zero})"

    def write(self, function: str, place: str, value: str = "v") -> str:
        if not (known := self.quantization):
            return f"{function}({place}, {value});"
        if known == HALVES:
            return f"{function}_halves({place}, {value});"
        return f"{function}_bytes({place}, quantize({scaled(value, known)}, {known.zero}));"


def coding_of(name: str, graph: Graph) -> Coding:
    return Coding(graph.quantization(name))
