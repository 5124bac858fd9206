"""Tasks and a memory plan to the instructions for one image."""

from math import prod

from msgspec import structs

from duolane.backends.overlay.compiler.memory import ChipPlan
from duolane.backends.overlay.compiler.tasks import Slice, Task, Work
from duolane.backends.overlay.compiler.tiling import Tile, Tiler
from duolane.backends.overlay.compiler.weights import pack
from duolane.backends.overlay.design import Design
from duolane.backends.overlay.isa import Instruction, Unit, View
from duolane.backends.overlay.program import Step
from duolane.models.errors import UnsupportedModel

_CARD_ALIGNMENT = 64  # for DMA
_MOST_INSTRUCTIONS = 1 << 16  # only tiles of a few pixels need more


class Emitter:
    def __init__(self, work: Work, plan: ChipPlan, design: Design, images: int) -> None:
        self.stream: list[Instruction] = []
        self.steps: list[Step] = []
        self.weights = bytearray()
        self.frame_bytes = 0
        self._work, self._plan, self._design = work, plan, design
        self._most_instructions = _MOST_INSTRUCTIONS // images
        self._packed: dict[Task, int] = {}
        self._on_card = {
            root: self._reserve(Slice(root, range(work.shapes[root][2])))
            for root in sorted(plan.spilled)
        }
        self.inputs = {name: self._port(piece) for name, piece in work.inputs.items()}
        self.outputs = {name: self._port(piece) for name, piece in work.outputs.items()}

    def emit(self) -> None:
        """An input comes down just before its first use, and an output goes up after its last."""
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
                    staged = View.dense(free, *view.shape)
                    self._move(Unit.DOWNLOAD, view, staged, task.layer)
                    view, free = staged, staged.end
                sources.append(view)
            target = self._view(task.target).crop(*tile.target)
            if task.target.root in spilled:
                staged = View.dense(free, *target.shape)
                self._compute(task, tile, sources, staged)
                self._move(Unit.UPLOAD, staged, target, task.layer)
            else:
                self._compute(task, tile, sources, target)

    def _compute(self, task: Task, tile: Tile, sources: list[View], target: View) -> None:
        source, other, *_ = *sources, View()
        x, run, weights = tile.x, source.channels, 0
        if task.filters and (array := task.instruction.array(self._design)):
            # Where a line of the window is one run of bytes, its pixels share the array's rows.
            if source.pixel == source.channels and x.dilation == 1:
                x, run = structs.replace(x, taps=1), x.taps * source.channels
            if task not in self._packed:
                self._packed[task] = len(self.weights)
                self.weights += pack(task.filters, array, run)
            weights = self._packed[task]
        operands = {"source": source, "other": other, "target": target}
        self._append(
            structs.replace(task.instruction, **operands, y=tile.y, x=x, run=run, weights=weights),
            Step(task.layer, task.products_per_pixel * target.height * target.width),
        )

    def _move(self, unit: Unit, source: View, target: View, layer: str) -> None:
        if source.pixel == target.pixel == source.channels:
            source, target = _by_lines(source), _by_lines(target)
        self._append(
            Instruction(unit, source=source, target=target, run=source.channels), Step(layer)
        )

    def _append(self, instruction: Instruction, step: Step) -> None:
        if len(self.stream) == self._most_instructions:
            raise UnsupportedModel(
                f"With {self._design}, the model needs over {_MOST_INSTRUCTIONS:,} instructions. "
                "Give the overlay more memory, or fewer images."
            )
        self.stream.append(instruction)
        self.steps.append(structs.replace(step, layer=self._work.label(step.layer)))

    def _port(self, piece: Slice) -> View:
        return self._view(piece) if piece.root in self._on_card else self._reserve(piece)

    def _reserve(self, piece: Slice) -> View:
        shape = self._work.shape(piece)
        view = View.dense(self.frame_bytes, *shape)
        self.frame_bytes += prod(shape) + -prod(shape) % _CARD_ALIGNMENT
        return view

    def _view(self, piece: Slice) -> View:
        root = piece.root
        whole = self._on_card.get(root) or View.dense(
            self._plan.addresses[root], *self._work.shapes[root]
        )
        return whole.crop(range(whole.height), range(whole.width), piece.channels)


def _by_lines(view: View) -> View:
    """Each line as one pixel, so that words are full however few the channels are."""
    size = view.width * view.channels
    return View(view.address, view.line, size, view.height, 1, size)
