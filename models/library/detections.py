"""The detectors of Transformers, as the `detect` section."""

from duolane.models.library.classes import label_names
from duolane.models.library.files import ModelFiles
from duolane.models.library.settings import LibrarySettings
from duolane.models.signature import OnnxSignature

# These give each box its best class, and end their scores with one for "no object".
_SOFTMAX = {"detr", "table-transformer", "yolos"}
# These score each class by itself, and keep the best so many. None is one for each query.
_SIGMOID = {
    **dict.fromkeys(("conditional_detr", "dab-detr", "deformable_detr", "deta"), 100),
    **dict.fromkeys(("rt_detr", "rt_detr_v2", "d_fine")),
}
_MOST_DETECTIONS = 1000


def read_detections(files: ModelFiles, model: OnnxSignature, settings: LibrarySettings) -> None:
    config = files.config()
    if not ("image" in settings.keys and model.output("logits") and model.output("pred_boxes")):
        return
    kind, labels = config.get("model_type"), label_names(config) or ["LABEL_0", "LABEL_1"]
    if kind not in _SOFTMAX and kind not in _SIGMOID:
        what = f"Duolane does not know how a {kind!r} model scores its boxes."
        settings.add_unsupported(what, "detect", "detect.activation")
    most = _SIGMOID.get(str(kind)) or config.get("num_queries") or 300
    settings.keys["labels"] = labels
    settings.keys["detect"] = {
        "packed": False,
        "boxes": "pred_boxes",
        "scores": "logits",
        "box_format": "cxcywh",
        "box_units": "fraction",
        "activation": "softmax" if kind in _SOFTMAX else "sigmoid",
        "background": len(labels) if kind in _SOFTMAX else None,
        "all_classes": kind not in _SOFTMAX,
        "overlap": 1,
        "max_detections": min(most, _MOST_DETECTIONS),
        "clip": False,
    }
