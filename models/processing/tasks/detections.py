"""From a detector's outputs to labelled boxes in the original picture."""

from collections.abc import Sequence
from typing import Annotated, NamedTuple, Self, TypedDict

import numpy as np
from msgspec import Meta

from duolane.models.config import DetectConfig, ModelConfig, find_output
from duolane.models.errors import BadConfig
from duolane.models.processing.images import TARGET_SIZES
from duolane.models.processing.media import Options, PictureView, Prepared, Size
from duolane.models.processing.tasks.base import Index, Label, Result, Score, Task, sigmoid, softmax
from duolane.models.spec import VARIABLE, ModelSpec, Shape, Tensor, Tensors

_YOLOV5_ANCHORS = 3  # for each cell of its grids
_YOLOV5_STRIDES = ((8, 16, 32), (8, 16, 32, 64), (4, 8, 16, 32))


class Detection(TypedDict):
    """One object in a picture."""

    label: Label
    index: Index
    score: Score
    box: Annotated[
        list[float], Meta(description="x1, y1, x2, y2 in pixels of the upright picture.")
    ]


class DetectionsResult(Result):
    """What a detector finds in a picture."""

    detections: Annotated[list[Detection], Meta(description="Best first.")]


class _Candidates(NamedTuple):
    corners: Tensor  # x1, y1, x2, y2 for each box
    scores: Tensor  # for each box and class or, with `classes`, one column
    classes: Tensor | None = None
    is_final: bool = False  # the graph has already suppressed those that overlap


class Detector(Task):
    name = "detection"
    result_type = DetectionsResult

    def __init__(self, config: DetectConfig, labels: Sequence[str], spec: ModelSpec) -> None:
        """Raises BadConfig if the outputs are not as `config` describes them."""
        self._config = config
        self._labels = labels
        self._background = config.background
        if config.background is None:
            names = [label.strip("_").lower() for label in labels]
            self._background = names.index("background") if "background" in names else None
        if config.packed:
            self._scores = find_output(spec, "detect.packed", None).name
            return
        boxes = find_output(spec, "detect.boxes", config.boxes)
        if boxes.shape and boxes.shape[-1] not in (4, VARIABLE):
            raise self._not_boxes(boxes.shape)
        scores = find_output(spec, "detect.scores", config.scores)
        self._scores = scores.name
        if config.classes:
            find_output(spec, "detect.classes", config.classes)
        elif scores.shape and len(scores.shape) == 3 and scores.shape[2] != VARIABLE:
            self._check_classes(_Candidates(np.empty((0, 4)), np.empty((0, scores.shape[2]))))

    @classmethod
    def of(cls, config: ModelConfig, spec: ModelSpec) -> Self | None:
        if config.detect and not config.image:
            raise BadConfig("`detect` needs `image`, which says how the model sees a picture.")
        if config.detect and config.image_embedding:
            raise BadConfig(
                "`detect` asks for boxes and `image_embedding` for a vector. Choose one."
            )
        return cls(config.detect, config.labels or (), spec) if config.detect else None

    def result(self, item: Prepared, outputs: Tensors, options: Options) -> DetectionsResult:
        config, view = self._config, item.view
        assert view, "`detect` comes with `image`"
        if not outputs[self._scores if config.packed else config.boxes].size:
            return {"detections": []}
        if config.packed:
            candidates = self._unpack(outputs[self._scores], view.seen_at)
        else:
            candidates = self._gather(outputs)
        self._check_classes(candidates)
        threshold = config.threshold if options.threshold is None else options.threshold
        rows, classes, scores = self._passing(candidates, threshold)
        corners = candidates.corners[rows].astype(np.float64)
        most = min(options.top_k or config.max_detections, config.max_detections)
        if candidates.is_final or config.overlap == 1:
            kept = list(range(min(most, len(rows))))
        else:
            kept = _suppress(corners, classes, config.overlap, most)
        placed = self._in_original(corners[kept], view, item.inputs).round(2).tolist()
        found = zip(classes[kept].tolist(), scores[kept].tolist(), placed, strict=True)
        return {
            "detections": [
                {"label": self._label(index), "index": index, "score": score, "box": box}
                for index, score, box in found
            ]
        }

    def _gather(self, outputs: Tensors) -> _Candidates:
        config, boxes = self._config, outputs[self._config.boxes]
        if boxes.shape[-1:] != (4,):
            raise self._not_boxes(boxes.shape)
        corners = _as_corners(boxes.reshape(-1, 4), config.box_format)
        scores = _per_box(outputs, config.scores, len(corners))
        if not config.classes:
            return _Candidates(corners, scores)
        return _Candidates(corners, scores, _per_box(outputs, config.classes, len(corners))[:, 0])

    def _unpack(self, output: Tensor, size: Size) -> _Candidates:
        """Any of YOLO's three forms, told apart by the output's shape."""
        if output.ndim != 3:
            raise BadConfig(
                f"detect.packed needs [batch, 4 + classes, boxes], but output {self._scores!r} is "
                f"{list(output.shape)}."
            )
        table, (rows, columns) = output[0], output.shape[1:]
        cells = (sum((size[0] // s) * (size[1] // s) for s in each) for each in _YOLOV5_STRIDES)
        is_by_anchor = any(rows == _YOLOV5_ANCHORS * count for count in cells)
        if is_by_anchor and rows != 4 + len(self._labels) and columns > 5:
            return _Candidates(_as_corners(table[:, :4], "cxcywh"), table[:, 5:] * table[:, 4:5])
        if columns == 6 and rows != 4 + len(self._labels):  # end to end
            return _Candidates(table[:, :4], table[:, 4:5], table[:, 5], is_final=True)
        if rows < 5:
            raise BadConfig(f"Output {self._scores!r} is {list(output.shape)}, with no scores.")
        return _Candidates(_as_corners(table[:4].T, "cxcywh"), table[4:].T)

    def _passing(self, found: _Candidates, threshold: float) -> tuple[Tensor, Tensor, Tensor]:
        """The row, class and score of each candidate that reaches the threshold, best first."""
        table = found.scores.astype(np.float32)
        if self._config.activation != "none":
            table = softmax(table) if self._config.activation == "softmax" else sigmoid(table)
        if found.classes is None and self._background is not None:
            table[:, self._background] = -np.inf
        if self._config.all_classes:
            rows, columns = np.nonzero(table >= threshold)
        else:
            rows = np.flatnonzero(table.max(axis=1) >= threshold)
            columns = table[rows].argmax(axis=1)
        scores = table[rows, columns]
        classes = columns if found.classes is None else found.classes[rows].astype(int)
        is_sound = np.isfinite(found.corners[rows]).all(axis=1) & (classes != self._background)
        order = np.flatnonzero(is_sound)[np.argsort(-scores[is_sound], kind="stable")]
        return rows[order], classes[order], scores[order]

    def _in_original(self, corners: Tensor, view: PictureView, inputs: Tensors) -> Tensor:
        if TARGET_SIZES in inputs:
            corners = corners / np.tile(inputs[TARGET_SIZES][0], 2)
        elif self._config.box_units == "pixels":
            corners = corners / (view.seen_at * 2)
        start, end = np.array(view.box[:2] * 2), np.array(view.box[2:] * 2)
        placed: Tensor = start + corners * (end - start)
        if self._config.clip:
            return placed.clip(np.maximum(start, 0), np.minimum(end, view.original * 2))
        return placed

    def _label(self, index: int) -> str:
        if self._labels and not 0 <= index < len(self._labels):
            raise BadConfig(f"The model found class {index}, but has {len(self._labels)} labels.")
        return self._labels[index] if self._labels else str(index)

    def _check_classes(self, candidates: _Candidates) -> None:
        if candidates.classes is not None:
            return
        count, labels = candidates.scores.shape[1], len(self._labels)
        scored = f"output {self._scores!r} scores {count} classes"
        is_last_unnamed = self._background == labels == count - 1  # as DETR's "no object" is
        if labels and labels != count and not is_last_unnamed:
            raise BadConfig(f"The config has {labels} labels, but {scored}.")
        if (self._background or 0) >= count:
            raise BadConfig(f"detect.background is {self._background}, but {scored}.")

    def _not_boxes(self, shape: Shape) -> BadConfig:
        name = self._config.boxes
        return BadConfig(f"detect.boxes needs 4 values to a box, but {name!r} is {list(shape)}.")


def _as_corners(boxes: Tensor, box_format: str) -> Tensor:
    boxes = boxes.astype(np.float64)
    first, second = boxes[:, :2], boxes[:, 2:]
    match box_format:
        case "yxyx":
            return boxes[:, [1, 0, 3, 2]]
        case "xywh":
            return np.hstack([first, first + second])
        case "cxcywh":
            return np.hstack([first - second / 2, first + second / 2])
    return boxes


def _per_box(outputs: Tensors, name: str, count: int) -> Tensor:
    """The named output, reshaped to one row for each of `count` boxes."""
    tensor = outputs[name]
    if not tensor.size or (tensor.size != count and tensor.size != count * tensor.shape[-1]):
        raise BadConfig(f"There are {count} boxes, but output {name!r} is {list(tensor.shape)}.")
    return tensor.reshape(count, -1)


def _suppress(corners: Tensor, classes: Tensor, overlap: float, most: int) -> list[int]:
    """Non-maximum suppression within each class, of boxes that are sorted best first."""
    areas = (corners[:, 2:] - corners[:, :2]).clip(0).prod(axis=1)
    kept: list[int] = []
    left = np.arange(len(corners))
    while left.size and len(kept) < most:
        best, left = left[0], left[1:]
        kept.append(best)
        start = np.maximum(corners[left, :2], corners[best, :2])
        end = np.minimum(corners[left, 2:], corners[best, 2:])
        shared = (end - start).clip(0).prod(axis=1)
        is_apart = shared <= overlap * (areas[left] + areas[best] - shared)
        left = left[is_apart | (classes[left] != classes[best])]
    return kept
