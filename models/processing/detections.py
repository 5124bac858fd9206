"""From a detector's outputs to labelled boxes in the original picture."""

from collections.abc import Sequence

import numpy as np

from duolane.models.config import DetectConfig, find_output
from duolane.models.errors import BadConfig
from duolane.models.processing.classes import sigmoid, softmax
from duolane.models.processing.media import Options, PictureView, Prepared, Result
from duolane.models.spec import VARIABLE, ModelSpec, Shape, Tensor, Tensors


class Detector:
    def __init__(self, config: DetectConfig, labels: Sequence[str], spec: ModelSpec) -> None:
        """Raises BadConfig if the outputs are not as `config` describes them."""
        self._config = config
        self._labels = labels
        self._background = config.background
        if config.background is None:
            names = [label.strip("_").lower() for label in labels]
            self._background = names.index("background") if "background" in names else None
        boxes = find_output(spec, "detect.boxes", config.boxes)
        if boxes.shape and boxes.shape[-1] not in (4, VARIABLE):
            raise self._not_boxes(boxes.shape)
        scores = find_output(spec, "detect.scores", config.scores)
        if config.classes:
            find_output(spec, "detect.classes", config.classes)
        elif scores.shape and len(scores.shape) == 3 and scores.shape[2] != VARIABLE:
            self._check_classes(scores.shape[2])

    def result(self, item: Prepared, outputs: Tensors, options: Options) -> Result:
        config, boxes = self._config, outputs[self._config.boxes]
        if not boxes.size:
            return {"detections": []}
        if boxes.shape[-1:] != (4,):
            raise self._not_boxes(boxes.shape)
        boxes = boxes.reshape(-1, 4)
        scores, classes = self._best_classes(outputs, len(boxes))
        threshold = config.threshold if options.threshold is None else options.threshold
        found = np.flatnonzero((scores >= threshold) & (classes != self._background))
        found = found[np.isfinite(boxes[found]).all(axis=1)]
        found = found[np.argsort(-scores[found], kind="stable")]
        corners = self._corners(boxes[found].astype(np.float64))
        most = options.top_k or config.max_detections
        kept = _suppress(corners, classes[found], config.overlap, min(most, config.max_detections))
        assert item.view, "`detect` comes with `image`"
        placed = self._in_original(corners[kept], item.view).round(2).tolist()
        return {
            "detections": [
                {**self._named(int(classes[i])), "score": float(scores[i]), "box": box}
                for i, box in zip(found[kept], placed, strict=True)
            ]
        }

    def _best_classes(self, outputs: Tensors, count: int) -> tuple[Tensor, Tensor]:
        """Each box's score and class."""
        config = self._config
        scores = _per_box(outputs, config.scores, count).astype(np.float32)
        if config.activation == "softmax":
            scores = softmax(scores)
        elif config.activation == "sigmoid":
            scores = sigmoid(scores)
        if config.classes:
            return scores.max(axis=1), _per_box(outputs, config.classes, count)[:, 0].astype(int)
        self._check_classes(scores.shape[1])
        if self._background is not None:
            scores[:, self._background] = -np.inf
        classes = scores.argmax(axis=1)
        return scores[np.arange(count), classes], classes

    def _corners(self, boxes: Tensor) -> Tensor:
        first, second = boxes[:, :2], boxes[:, 2:]
        match self._config.box_format:
            case "xyxy":
                return boxes
            case "yxyx":
                return boxes[:, [1, 0, 3, 2]]
            case "xywh":
                return np.hstack([first, first + second])
            case "cxcywh":
                return np.hstack([first - second / 2, first + second / 2])

    def _in_original(self, corners: Tensor, view: PictureView) -> Tensor:
        if self._config.box_units == "pixels":
            corners = corners / (view.seen_at * 2)
        start, end = np.array(view.box[:2] * 2), np.array(view.box[2:] * 2)
        placed: Tensor = start + corners.clip(0, 1) * (end - start)
        return placed

    def _named(self, index: int) -> Result:
        if self._labels and not 0 <= index < len(self._labels):
            raise BadConfig(f"The model found class {index}, but has {len(self._labels)} labels.")
        return {"label": self._labels[index] if self._labels else str(index), "index": index}

    def _check_classes(self, count: int) -> None:
        scored = f"output {self._config.scores!r} scores {count} classes"
        if self._labels and len(self._labels) != count:
            raise BadConfig(f"The config has {len(self._labels)} labels, but {scored}.")
        if (self._background or 0) >= count:
            raise BadConfig(f"detect.background is {self._background}, but {scored}.")

    def _not_boxes(self, shape: Shape) -> BadConfig:
        name = self._config.boxes
        return BadConfig(f"detect.boxes needs 4 values to a box, but {name!r} is {list(shape)}.")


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
