"""Emits the instructions for one image, from the tasks and the memory plan."""

from math import prod

from msgspec import structs

from duolane.backends.overlay.compiler.memory import ChipPlan
from duolane.backends.overlay.compiler.shares import Share
from duolane.backends.overlay.compiler.tasks import Slice, Task, TaskList
from duolane.backends.overlay.compiler.tiling import TaskTile, Tiler
from duolane.backends.overlay.compiler.weights import pack
from duolane.backends.overlay.design import Array, Design
from duolane.backends.overlay.isa import Instruction, MapView, Reduction, Unit
from duolane.backends.overlay.layers import ConvLayer
from duolane.backends.overlay.program import InstructionInfo
from duolane.models.errors import UnsupportedModel

_CARD_ALIGNMENT = 64  # for DMA
_MOST_INSTRUCTIONS = 1 << 16  # only tiles of a few pixels need more


class Emitter:
    def __init__(
        self, work: TaskList, plan: ChipPlan, design: Design, images: int, share: Share
    ) -> None:
        self.stream: list[Instruction] = []
        self.steps: list[InstructionInfo] = []
        self.weights = bytearray()
        self.frame_bytes = 0
        self._work, self._plan, self._design, self._share = work, plan, design, share
        self._most_instructions = _MOST_INSTRUCTIONS // images
        self._packed: dict[Task, int] = {}
        self._on_card = {
            root: self._reserve(Slice(root, range(work.shapes[root][2])))
            for root in sorted(plan.spilled)
        }
        self.inputs = {name: self._port(piece) for name, piece in work.inputs.items()}
        self.outputs = {name: self._port(piece) for name, piece in work.outputs.items()}

    def emit(self) -> None:
        """Download each input just before its first use, and upload each output after its last."""
        work, on_chip = self._work, self._plan.addresses
        last_writers = {task.target.root: task for task in work.tasks}
        awaited = {name for name in work.inputs if name in on_chip}
        for task in work.tasks:
            for name in sorted(awaited.intersection(piece.root for piece in task.sources)):
                self._move(Unit.DOWNLOAD, self.inputs[name], self._view(work.inputs[name]), name)
                awaited.remove(name)
            self._emit_tiles(task)
            for name, piece in work.outputs.items():
                if piece.root in on_chip and last_writers[piece.root] is task:
                    self._move(Unit.UPLOAD, self._view(piece), self.outputs[name], name)

    def _emit_tiles(self, task: Task) -> None:
        area, spilled = self._plan.staging.get(task, range(0)), self._plan.spilled
        for number, tile in enumerate(Tiler(self._work, task, spilled).tiles(len(area))):
            free = area.start + number % 2 * (len(area) // 2)
            sources = []
            for piece in task.sources:
                view = self._view(piece).crop(*tile.source)
                if piece.root in spilled:
                    staged = MapView.dense(free, *view.shape)
                    self._move(Unit.DOWNLOAD, view, staged, task.layer)
                    view, free = staged, staged.end
                sources.append(view)
            target = self._view(task.target).crop(*tile.target)
            if task.target.root in spilled:
                staged = MapView.dense(free, *target.shape)
                self._compute(task, tile, sources, staged)
                self._move(Unit.UPLOAD, staged, target, task.layer)
            else:
                self._compute(task, tile, sources, target)

    def _compute(self, task: Task, tile: TaskTile, sources: list[MapView], target: MapView) -> None:
        source, other, *_ = *sources, MapView()
        operands = {"source": source, "other": other, "target": target}
        instruction = structs.replace(
            task.instruction, **operands, y=tile.y, x=tile.x, run=source.channels
        )
        if task.filters and (array := instruction.array(self._design)):
            instruction = self._convolution(task, task.filters, array, instruction)
        per_pixel = task.products_per_pixel * instruction.source.channels // source.channels
        self._append(
            instruction, InstructionInfo(task.layer, per_pixel * target.height * target.width)
        )

    def _convolution(
        self, task: Task, filters: ConvLayer, array: Array, plain: Instruction
    ) -> Instruction:
        instruction, source, x = plain, plain.source, plain.x
        # Where a line of the window is one run of bytes, its pixels share the array's rows.
        if source.pixel == source.channels and x.dilation == 1:
            run = x.taps * source.channels
            instruction = structs.replace(plain, x=structs.replace(x, taps=1), run=run)
        label, passes = self._work.label(task.layer), instruction.words_per_window(array.rows)
        if plain.unit == Unit.CONVOLVE and self._share.splits(label, filters, array, passes):
            channels = self._share.channels(source.channels)
            own = source.crop(range(source.height), range(source.width), channels)
            instruction = structs.replace(
                plain, source=own, run=own.channels, reduction=Reduction.RING_SUM
            )
        if task not in self._packed:
            self._packed[task] = len(self.weights)
            filters = self._share.filters(filters) if instruction.is_split else filters
            self.weights += pack(filters, array, instruction.run)
        return structs.replace(instruction, weights=self._packed[task])

    def _move(self, unit: Unit, source: MapView, target: MapView, layer: str) -> None:
        if source.pixel == target.pixel == source.channels:
            source, target = _by_lines(source), _by_lines(target)
        self._append(
            Instruction(unit, source=source, target=target, run=source.channels),
            InstructionInfo(layer),
        )

    def _append(self, instruction: Instruction, step: InstructionInfo) -> None:
        if len(self.stream) == self._most_instructions:
            raise UnsupportedModel(
                f"With {self._design}, the model needs over {_MOST_INSTRUCTIONS:,} instructions. "
                "Give the overlay more memory, or fewer images."
            )
        self.stream.append(instruction)
        self.steps.append(structs.replace(step, layer=self._work.label(step.layer)))

    def _port(self, piece: Slice) -> MapView:
        return self._view(piece) if piece.root in self._on_card else self._reserve(piece)

    def _reserve(self, piece: Slice) -> MapView:
        shape = self._work.shape(piece)
        view = MapView.dense(self.frame_bytes, *shape)
        self.frame_bytes += prod(shape) + -prod(shape) % _CARD_ALIGNMENT
        return view

    def _view(self, piece: Slice) -> MapView:
        root = piece.root
        whole = self._on_card.get(root) or MapView.dense(
            self._plan.addresses[root], *self._work.shapes[root]
        )
        return whole.crop(range(whole.height), range(whole.width), piece.channels)


def _by_lines(view: MapView) -> MapView:
    """View each line as one pixel, so that transfers use full words even with few channels."""
    size = view.width * view.channels
    return MapView(view.address, view.line, size, view.height, 1, size)
