"""Kernel templates to OpenCL C.

A template holds a kernel's body. Its operands arrive as typed pointers, and each parameter with an
upper-case name as a compile-time constant. Only numbers and the compiler's own text are ever
rendered: nothing that a model names reaches the source.
"""

import hashlib
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

import jinja2
import numpy as np

from duolane.backends.opencl.compiler.view import View
from duolane.backends.opencl.dots import dot_of
from duolane.backends.opencl.plan import Target

C_TYPES: Mapping[np.dtype[Any], str] = {
    np.dtype(dtype): name
    for dtype, name in {
        "float32": "float",
        "float16": "ushort",  # see kernels/halves.cl
        "bool": "uchar",
        "int8": "char",
        "uint8": "uchar",
        "int16": "short",
        "uint16": "ushort",
        "int32": "int",
        "uint32": "uint",
        "int64": "long",
        "uint64": "ulong",
    }.items()
}

_NAME = "KERNEL_NAME"
# Parts of the prelude that not every driver can build, and the signs that a kernel needs them.
_OPTIONAL = {"quantized/dots.cl": re.compile(r"dot_|shorts"), "halves.cl": re.compile(r"_halves\(")}
_TEMPLATES = jinja2.Environment(
    loader=jinja2.FileSystemLoader(Path(__file__).parents[1] / "kernels"),
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    keep_trailing_newline=True,
)


@dataclass(frozen=True, slots=True)
class Kernel:
    name: str  # follows from the source, so that layers which are alike share one kernel
    source: str
    types: tuple[str, ...]  # of the elements of its operands


def render_kernel(
    template: str,
    operands: Mapping[str, View],
    parameters: Mapping[str, Any],
    target: Target,
    group: tuple[int, ...],
) -> Kernel:
    body = render(template, **parameters, target=target, LANES=target.lanes)
    source = render(
        "frame.cl",
        name=_NAME,
        body=body.strip(),
        operands=[
            {"name": name, "type": C_TYPES[view.dtype], "constant": view.buffer.constant}
            for name, view in operands.items()
        ],
        constants={name: int(value) for name, value in parameters.items() if name.isupper()},
        target=target,
        group=group,
    )
    name = f"{PurePosixPath(template).stem}_{hashlib.sha256(source.encode()).hexdigest()[:10]}"
    types = tuple(C_TYPES[view.dtype] for view in operands.values())
    return Kernel(name, source.replace(_NAME, name), types)


def render(template: str, **parameters: Any) -> str:
    return _TEMPLATES.get_template(template).render(parameters)


def render_program(kernels: Iterable[Kernel], target: Target) -> str:
    features = [name for name in (*target.features, dot_of(target).feature) if name]
    sources = [kernel.source for kernel in dict.fromkeys(kernels)]
    parts = ["prelude.cl", "bytes.cl"]
    parts += [part for part, use in _OPTIONAL.items() if any(map(use.search, sources))]
    if target.family == "gpu":
        parts = ["gpu/halves.cl" if part == "halves.cl" else part for part in parts]
    prelude = "".join(render(part, target=target, features=features) for part in parts)
    return "\n".join((prelude, *sources))
