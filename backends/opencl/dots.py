"""The INT8 dot-product instructions that kernels can use. See kernels/quantized/dots.cl."""

from collections.abc import Mapping
from dataclasses import dataclass

from duolane.backends.opencl.plan import Target


@dataclass(frozen=True, slots=True)
class Dot:
    lanes: tuple[int, ...]  # the vector widths that it is written for
    needs: tuple[str, ...] = ()  # any one of these processor flags or OpenCL extensions
    feature: str | None = None  # what the driver's compiler must be told to use
    # Whether it adds pairs of products in 16 bits, which only some weights make safe.
    narrow: bool = False
    shift: int = 0  # taken off each activation, for an instruction whose bytes are all signed


PORTABLE = "portable"
# The fastest first.
DOTS: Mapping[str, Dot] = {
    "avx512-vnni": Dot((16,), ("avx512_vnni",), "avx512vnni"),
    "avx-vnni": Dot((8,), ("avx_vnni",), "avxvnni"),
    "avx512": Dot((16,), ("avx512bw",), narrow=True),
    "avx2": Dot((8,), ("avx2",), narrow=True),
    "ssse3": Dot((4,), ("ssse3",), narrow=True),
    "arm-sdot": Dot((4,), ("asimddp",), "dotprod", shift=128),
    "dp4a": Dot((1,), ("cl_nv_device_attribute_query",)),
    "khr": Dot((1,), ("cl_khr_integer_dot_product",)),
    "arm-cl": Dot((1,), ("cl_arm_integer_dot_product_int8",), shift=128),
    PORTABLE: Dot((1, 4, 8, 16)),
}


def dot_of(target: Target) -> Dot:
    return DOTS[target.dot or PORTABLE]
