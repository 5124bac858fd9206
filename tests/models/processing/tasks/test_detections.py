import numpy as np
import pytest

from duolane.models.config import DetectConfig
from duolane.models.errors import BadConfig
from duolane.models.processing.media import Options, PictureView, Prepared
from duolane.models.processing.tasks.detections import Detector
from duolane.models.spec import ModelSpec, TensorSpec

LABELS = ("background", "cat", "dog")
CENTRE = PictureView(box=(100, 0, 300, 100), seen_at=(20, 10), original=(400, 100))


def detect(outputs, options=None, labels=LABELS, view=CENTRE, **config):
    outputs = {name: np.array([values], np.float32) for name, values in outputs.items()}
    declared = tuple(TensorSpec(name, "FP32", tensor.shape) for name, tensor in outputs.items())
    detector = Detector(
        DetectConfig(**config), labels, ModelSpec((), declared, 1, "fp32", (), False)
    )
    result = detector.result(Prepared({}, view), outputs, options or Options())
    return [
        (found["label"], round(found["score"], 2), found["box"]) for found in result["detections"]
    ]


@pytest.mark.parametrize(
    ("box", "config"),
    [
        ([0.1, 0.2, 0.5, 0.8], {}),
        ([0.2, 0.1, 0.8, 0.5], {"box_format": "yxyx"}),
        ([0.1, 0.2, 0.4, 0.6], {"box_format": "xywh"}),
        ([0.3, 0.5, 0.4, 0.6], {"box_format": "cxcywh"}),
        ([2, 2, 10, 8], {"box_units": "pixels"}),
    ],
)
def test_a_box_is_placed_in_the_original(box, config):
    outputs = {"boxes": [box], "scores": [[0, 0.9, 0.1]]}
    assert detect(outputs, **config) == [("cat", 0.9, [120, 20, 200, 80])]


def test_a_box_gives_way_to_a_better_one_of_its_class_that_overlaps_it():
    whole, most, corner, broken = [-1, 0, 1, 2], [-1, 0, 0.9, 2], [0, 0, 0.1, 0.1], [np.nan] * 4
    outputs = {
        "boxes": [most, whole, most, corner, corner, broken],
        "scores": [[0, 0.8, 0], [0, 0.9, 0], [0, 0, 0.7], [0, 0.6, 0], [0.9, 0, 0.4], [0, 1, 0]],
    }
    assert detect(outputs) == [
        ("cat", 0.9, [100, 0, 300, 100]),
        ("dog", 0.7, [100, 0, 280, 100]),
        ("cat", 0.6, [100, 0, 120, 10]),
    ]
    assert len(detect(outputs, overlap=1)) == 4
    assert len(detect(outputs, Options(threshold=0.3))) == 4
    assert len(detect(outputs, Options(top_k=2))) == len(detect(outputs, max_detections=2)) == 2
    assert detect(outputs, threshold=0.95) == []


def test_scores_may_be_logits_or_come_with_their_classes():
    boxes, placed = {"boxes": [[0, 0, 1, 1]]}, [100, 0, 300, 100]
    logits = boxes | {"scores": [[0, 0, np.log(8)]]}
    assert detect(logits, activation="softmax") == [("dog", 0.8, placed)]
    assert detect(logits, activation="sigmoid") == [("dog", 0.89, placed)]
    chosen = boxes | {"scores": [0.7], "kinds": [2]}
    assert detect(chosen, classes="kinds") == [("dog", 0.7, placed)]
    assert detect(chosen, labels=(), classes="kinds") == [("2", 0.7, placed)]


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"boxes": "rects"}, r"'rects'.*\['boxes', 'scores'\]"),
        ({"boxes": "scores"}, "4 values"),
        ({"labels": ("cat",)}, "1 labels.*3 classes"),
        ({"background": 3}, "detect.background is 3"),
    ],
)
def test_a_config_that_does_not_describe_the_outputs_is_refused(config, cause):
    with pytest.raises(BadConfig, match=cause):
        detect({"boxes": [[0, 0, 1, 1]], "scores": [[0, 1, 0]]}, **config)


def test_a_last_class_for_no_object_needs_no_label_and_boxes_may_leave_the_picture():
    outputs = {"boxes": [[-0.5, 0, 1, 1]] * 2, "scores": [[0.6, 0.1, 0.3], [0.1, 0.1, 0.8]]}
    found = detect(outputs, labels=("cat", "dog"), background=2, clip=False)
    assert found == [("cat", 0.6, [0, 0, 300, 100])]


def test_a_box_may_be_reported_for_all_its_classes():
    outputs = {"boxes": [[0, 0, 1, 1]], "scores": [[0.9, 0.6, 0.8]]}
    assert [found[:2] for found in detect(outputs, all_classes=True)] == [
        ("dog", 0.8),
        ("cat", 0.6),
    ]


def yolov5():
    rows = np.zeros((126, 7))  # three for each cell of grids of 8, 16 and 32 pixels
    rows[4] = 6, 5, 8, 6, 0.9, 0.1, 1
    return rows


@pytest.mark.parametrize(
    "output",
    [
        np.transpose([[6, 5, 8, 6, 0.1, 0.9], [6, 5, 8, 5, 0, 0.8]]),
        [[2, 2, 10, 8, 0.9, 1]],
        yolov5(),
    ],
    ids=["by column", "end to end", "with objectness"],
)
def test_each_of_yolos_packed_forms_is_read(output):
    keys = {"view": PictureView((0, 0, 128, 64), (64, 32), (128, 64)), "labels": ("cat", "dog")}
    found = detect({"output0": output}, packed=True, box_units="pixels", **keys)
    assert found == [("dog", 0.9, [4, 4, 20, 16])]
