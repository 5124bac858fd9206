"""What passes between a pipeline's steps, for a request of tensors, or of pictures or texts."""

import asyncio
from collections.abc import Mapping, Sequence
from functools import partial
from time import monotonic_ns
from typing import Any, cast

import numpy as np
import orjson
from msgspec import structs

from duolane.models.config.pipeline import DETECTIONS
from duolane.models.errors import BadInput, TooLarge
from duolane.models.processing.crops import Crop, CropReader, Original
from duolane.models.processing.media import (
    MOST_ITEMS,
    NO_OPTIONS,
    Images,
    Media,
    Options,
    Prepared,
    Reader,
    size_of,
)
from duolane.models.processing.tasks.base import Result
from duolane.models.processing.tasks.embeddings import Embedder
from duolane.models.spec import Tensor, Tensors
from duolane.server.deployments.loaded_model import Deployment
from duolane.server.deployments.pipelines.pipeline import BoundPipeline
from duolane.server.deployments.pipelines.wiring import FROM_REQUEST, Source, Step
from duolane.server.inference.call import Call
from duolane.server.inference.preprocessing import (
    ItemOutputs,
    ItemRuns,
    Preparation,
    Preprocessors,
)

# A small file can make a large picture, and a request's pictures are kept until its end.
MOST_DECODED_BYTES = 1 << 30


class TensorValues:
    def __init__(self, pipeline: BoundPipeline, inputs: Tensors) -> None:
        self._pipeline = pipeline
        self._tensors: dict[int, Tensors] = {FROM_REQUEST: inputs}

    def inputs(self, step: Step) -> Tensors:
        inputs = {}
        for name, source in step.inputs.items():
            inputs[name] = self._tensors[source.step][source.name]
        return _checked(step, inputs)

    def note(self, index: int, outputs: Tensors) -> None:
        self._tensors[index] = outputs

    def outputs(self) -> Tensors:
        outputs = {}
        for name, (source, _) in self._pipeline.wiring.outputs.items():
            outputs[name] = self._tensors[source.step][source.name]
        return outputs


class MediaValues:
    """Each step has an item for each picture or text of the request, or for each crop."""

    def __init__(
        self, pipeline: BoundPipeline, call: Call, media: Media, threads: Preprocessors, due_ns: int
    ) -> None:
        self._pipeline = pipeline
        self._steps = pipeline.steps
        self._call = call
        self._media = media
        self._threads = threads
        self._due_ns = due_ns
        self._size_bytes = max(1, size_of(media))
        self._ran: dict[int, ItemOutputs] = {}
        # By detector, or None for the request: the crops, and the results that are theirs.
        self._crops: dict[int | None, list[Crop]] = {}
        self._results: dict[int | None, list[dict[str, Any]]] = {None: [{} for _ in media.items]}
        self._found: dict[int, list[Result]] = {}  # by detector
        self._originals: list[Original] = []
        self._held_bytes = 0
        if isinstance(media, Images) and sum(step.reads_media for step in self._steps) > 1:
            self._originals = [Original(item) for item in media.items]
            self._crops[None] = [Crop(original) for original in self._originals]

    def count(self, step: Step) -> int:
        """Its items, once the steps before it have run."""
        return len(self._results[step.crops_of])

    async def prepare(self, index: int, deployment: Deployment) -> ItemRuns:
        step, model, timing = self._steps[index], deployment.model, self._pipeline.history[index]
        reader, items = self._reader(step)
        is_first = step.reads_media and step.crops_of is None
        is_pictures = step.reads_media and isinstance(self._media, Images)
        packing = None if is_pictures else model.routes.packing
        options = self._call.options if is_first else NO_OPTIONS
        work = Preparation(reader, items, options, model.facts.findings.batching, packing)
        size = self._size_bytes if is_first else 1
        each, runs = 1 if is_first else len(items), None
        expected_ns = each * timing.preparing.usual_ns(size, monotonic_ns())
        while runs is None:
            left_ns = max(0, expected_ns - work.spent_ns)
            runs = await self._threads.run(work.advance, self._due_ns, left_ns, self._size_bytes)
            self._hold_pictures()
        timing.preparing.note(size, work.spent_ns // each, monotonic_ns())
        return runs

    async def note(self, index: int, ran: ItemOutputs) -> None:
        self._ran[index] = ran
        if any(step.crops_of == index for step in self._steps):
            cut = partial(self._cut_crops, index)
            await asyncio.to_thread(cut) if len(ran.items) > 1 else cut()
            for result in cast(Any, self._found[index]):
                crops, caller = len(result[DETECTIONS]), self._call.hold.caller
                self._pipeline.history[index].crops.note(caller, crops, monotonic_ns())

    def answer(self) -> ItemOutputs:
        """The results of one model's task are left to the codec. Any others are made here."""
        wiring = self._pipeline.wiring
        main = self._ran[wiring.results[0] if wiring.results else 0]
        outputs = [
            {name: self._tensor(source, item) for name, (source, _) in wiring.outputs.items()}
            for item in range(len(self._media.items))
        ]
        is_labelled = any(self._steps[index].labelled for index in wiring.results)
        results = self._merged_results() if len(wiring.results) > 1 or is_labelled else None
        if results and self._pipeline.has_crops:
            for each, result in zip(outputs, results, strict=True):
                text = orjson.dumps(result[DETECTIONS], option=orjson.OPT_SERIALIZE_NUMPY)
                each[DETECTIONS] = np.array([text.decode()], object)
        elif wiring.results and self._call.wants_items:  # the task reads its model's own names
            outputs = [{**own, **each} for own, each in zip(main.outputs, outputs, strict=True)]
        made = None if self._pipeline.has_own_task else cast(Any, results)
        return ItemOutputs(main.items, outputs, made)

    def _reader(self, step: Step) -> tuple[Reader, Sequence[Any]]:
        interpreter = step.deployment.interpreter
        if not step.reads_media:
            return _Link(step, self), range(self.count(step))
        if not self._originals:
            return interpreter.reader(self._media), self._media.items
        assert interpreter.images
        crops, most = self._crops[step.crops_of], interpreter.images.most_items
        if len(crops) > most:
            raise TooLarge(
                f"There are {len(crops)} crops, and its model takes {most} at most. Send fewer "
                "pictures, or lower top_k or the detector's max_detections."
            )
        return CropReader(interpreter.images, "image" if step.crops_of is None else "crop"), crops

    def _hold_pictures(self) -> None:
        size_bytes = sum(original.size_bytes for original in self._originals)
        if size_bytes > MOST_DECODED_BYTES and len(self._originals) > 1:
            raise TooLarge(
                f"The pictures take over {MOST_DECODED_BYTES >> 20} MiB once they are decoded. "
                "Send them in several requests."
            )
        if size_bytes > self._held_bytes:
            self._call.hold.add(size_bytes - self._held_bytes)
            self._held_bytes = size_bytes

    def linked(self, step: Step, item: int) -> Prepared:
        """A step's inputs for one item. The rest is as the step before it had it."""
        inputs = {name: self._tensor(source, item) for name, source in step.inputs.items()}
        before = self._ran[next(iter(step.inputs.values())).step].items[item]
        return structs.replace(before, inputs=_checked(step, inputs))

    def _tensor(self, source: Source, item: int) -> Tensor:
        ran = self._ran[source.step]
        if not source.is_embedding:
            return ran.outputs[item][source.name]
        embedder = cast(Embedder, self._steps[source.step].deployment.interpreter.task)
        return embedder.embed(ran.items[item], ran.outputs[item], NO_OPTIONS)[np.newaxis]

    def _results_of(self, index: int) -> list[Result]:
        """The request's `top_k` and `threshold` are not for its crops."""
        step, ran = self._steps[index], self._ran[index]
        task, outputs = step.task, ran.outputs
        assert task
        if labelled := step.labelled:
            source = labelled.source._replace(step=index)
            outputs = [{labelled.output: self._tensor(source, i)} for i in range(len(outputs))]
        options = self._call.options if step.crops_of is None else NO_OPTIONS
        results = [task.result(*each, options) for each in zip(ran.items, outputs, strict=True)]
        for crop, result in zip(self._crops.get(step.crops_of, ()), results, strict=False):
            for detection in cast(Any, result).get(DETECTIONS, ()):
                detection["box"] = crop.in_original(detection["box"])
        return results

    def _cut_crops(self, detector: int) -> None:
        found = self._results_of(detector)
        seen = zip(self._crops[self._steps[detector].crops_of], cast(Any, found), strict=True)
        detections = [(crop, each) for crop, result in seen for each in result[DETECTIONS]]
        self._crops[detector] = [Crop(crop.original, each["box"]) for crop, each in detections]
        self._results[detector] = [each for _, each in detections]
        self._found[detector] = found

    def _merged_results(self) -> list[dict[str, Any]]:
        """A key that an earlier step has taken becomes `STEP.KEY`."""
        for index in self._pipeline.wiring.results:
            step = self._steps[index]
            results = self._found[index] if index in self._found else self._results_of(index)
            for merged, result in zip(self._results[step.crops_of], results, strict=True):
                for key, value in cast(Mapping[str, Any], result).items():
                    merged[f"{step.name}.{key}" if key in merged else key] = value
        return self._results[None]


class _Link:
    """Reads a step's inputs from the outputs of earlier steps."""

    noun = "item"
    most_items = MOST_ITEMS

    def __init__(self, step: Step, values: MediaValues) -> None:
        self._step, self._values = step, values

    def read(self, item: int, options: Options = NO_OPTIONS) -> Prepared:
        return self._values.linked(self._step, item)

    def blank(self) -> None:
        return None


def _checked(step: Step, inputs: Tensors) -> Tensors:
    """An axis of any size in one model may have a fixed one in the next."""
    for tensor in step.deployment.spec.inputs:
        if not tensor.accepts(shape := inputs[tensor.name].shape):
            raise BadInput(
                f"Input {tensor.name!r} must have shape {list(tensor.shape or ())} (-1 is any "
                f"size), but gets {list(shape)}."
            )
    return inputs
