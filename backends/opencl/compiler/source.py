"""Kernel templates to OpenCL C.

A template holds a kernel's body. Its operands arrive as typed pointers, and each parameter with an
upper-case name as a compile-time constant. Only numbers and the compiler's own text are ever
rendered: nothing that a model names reaches the source.
"""

import hashlib
import re
from collections.abc import Iterable, Mapping, Sequence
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
class Operand:
    name: str
    type: str  # of its elements
    constant: bool

    @property
    def pointer(self) -> str:
        return f"__global {'const ' if self.constant else ''}{self.type} *"


@dataclass(frozen=True, slots=True)
class Routine:
    """On a GPU, a template's body as a function, so that one kernel can run several."""

    name: str
    source: str
    operands: tuple[Operand, ...]
    shared_words: int  # of local memory


@dataclass(frozen=True, slots=True)
class Kernel:
    name: str  # follows from the source, so that layers which are alike share one kernel
    source: str
    types: tuple[str, ...]  # of the elements of its operands
    routines: tuple[Routine, ...] = ()  # that it calls


def render_kernel(
    template: str,
    operands: Mapping[str, View],
    parameters: Mapping[str, Any],
    target: Target,
    group: tuple[int, ...],
) -> Kernel:
    body = render(template, **parameters, target=target, LANES=target.lanes)
    # A body that asks which group it is in may declare local memory, which only a kernel can.
    is_routine = target.family == "gpu" and not re.search(
        r"get_(group|global)_id|__local \w+ \w+\[", body
    )
    listed = tuple(Operand(n, C_TYPES[v.dtype], v.buffer.constant) for n, v in operands.items())
    source = render(
        "gpu/routine.cl" if is_routine else "frame.cl",
        name=_NAME,
        body=body.strip(),
        operands=listed,
        constants={name: int(value) for name, value in parameters.items() if name.isupper()},
        target=target,
        group=group,
    )
    stem = PurePosixPath(template).stem
    name, source = _named(stem, source)
    if is_routine:
        routine = Routine(name, source, listed, parameters.get("SHARED", 0))
        return join_routines(stem, [routine], group[0])
    return Kernel(name, source, tuple(operand.type for operand in listed))


def join_routines(
    stem: str, routines: Sequence[Routine], items: int, groups: Sequence[int] = ()
) -> Kernel:
    """A kernel whose work-groups of so many `items` run the routines. See gpu/launch.cl."""
    source = render("gpu/launch.cl", name=_NAME, routines=routines, items=items, groups=groups)
    types = tuple(operand.type for routine in routines for operand in routine.operands)
    return Kernel(*_named(stem, source), types, tuple(routines))


def _named(stem: str, source: str) -> tuple[str, str]:
    name = f"{stem}_{hashlib.sha256(source.encode()).hexdigest()[:10]}"
    return name, source.replace(_NAME, name)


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
