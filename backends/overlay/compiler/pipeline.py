"""Compiles a part of a model, or a network of integer layers, to a program."""

from collections.abc import Sequence
from math import prod

from msgspec import structs

from duolane.backends.graph.ir import Graph
from duolane.backends.overlay.compiler.emitter import Emitter
from duolane.backends.overlay.compiler.flags import with_flags
from duolane.backends.overlay.compiler.lowering import lower
from duolane.backends.overlay.compiler.memory import plan_chip
from duolane.backends.overlay.compiler.shares import Share
from duolane.backends.overlay.compiler.tasks import plan_work
from duolane.backends.overlay.design import Design, Schedule
from duolane.backends.overlay.isa import Instruction, Unit
from duolane.backends.overlay.layers import ConvLayer, LayerList
from duolane.backends.overlay.program import Executable, Program
from duolane.models.errors import UnsupportedModel

_ADDRESSES = 1 << 31
_EVERYTHING = Share()


def compile_part(
    part: Graph, design: Design, schedule: Schedule, share: Share = _EVERYTHING
) -> Executable:
    """Compile a part that `divide_graph` assigned to the device."""
    lowered = lower(part, design)
    if missing := set(part.outputs) - {edge.tensor for edge in lowered.outputs}:
        raise UnsupportedModel(f"No layer on the overlay computes the output {min(missing)!r}.")
    program = compile_network(lowered.network, design, schedule, lowered.images, share)
    return Executable(program, lowered.inputs, lowered.outputs)


def compile_ring(
    network: LayerList, design: Design, schedule: Schedule, images: int, engines: int
) -> list[Program]:
    """A program for each engine of a ring."""
    shares = (Share(engine, engines) for engine in range(engines))
    return [compile_network(network, design, schedule, images, share) for share in shares]


def compile_network(
    network: LayerList, design: Design, schedule: Schedule, images: int, share: Share = _EVERYTHING
) -> Program:
    on_stem = _for_stem(network, design) if schedule == "rate" else None
    work = plan_work(network, design.main, on_stem)
    plan = plan_chip(work, design.memory_bytes)
    emitter = Emitter(work, plan, design, images, share)
    emitter.emit()
    if max(images * emitter.frame_bytes, len(emitter.weights)) >= _ADDRESSES:
        raise UnsupportedModel("The overlay addresses 2 GiB of weights, and as much of images.")
    return Program(
        design=design,
        images=images,
        stream=repeated(emitter.stream, emitter.frame_bytes, images),
        steps=tuple(emitter.steps),
        inputs=emitter.inputs,
        outputs=emitter.outputs,
        frame_bytes=emitter.frame_bytes,
        chip_bytes=plan.size_bytes,
        weights=bytes(emitter.weights),
        engines=share.engines,
    )


def repeated(
    first: Sequence[Instruction], frame_bytes: int, images: int
) -> tuple[Instruction, ...]:
    """Repeat one image's instructions for each image. They overlap as far as their flags allow."""
    return with_flags([_in_frame(each, i * frame_bytes) for i in range(images) for each in first])


def _for_stem(network: LayerList, design: Design) -> ConvLayer | None:
    """The first convolution that reads an input and fits the stem array, if there is one."""
    for layer in network.layers:
        if (
            isinstance(layer, ConvLayer)
            and layer.sources[0] in network.inputs
            and layer.weights.shape[1] == network.shapes[layer.sources[0]][2] <= design.stem.rows
            and prod(layer.weights.shape[2:]) <= design.stem.depth
        ):
            return layer
    return None


def _in_frame(instruction: Instruction, frame: int) -> Instruction:
    if instruction.unit == Unit.DOWNLOAD:
        return structs.replace(instruction, source=instruction.source.moved(frame))
    if instruction.unit == Unit.UPLOAD:
        return structs.replace(instruction, target=instruction.target.moved(frame))
    return instruction
