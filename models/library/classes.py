"""A classifier's labels, and how its logits become scores."""

from duolane.models.errors import BadConfig
from duolane.models.library.files import SENTENCE_CONFIG, ModelFiles
from duolane.models.library.settings import SCORING, Document, LibrarySettings
from duolane.models.processing.labels import scoring
from duolane.models.signature import OnnxSignature
from duolane.models.spec import VARIABLE

_HEADS = ("ForSequenceClassification", "ForImageClassification", "ForAudioClassification")
_TOKEN_HEAD = "ForTokenClassification"
_MOST_UNNAMED = 100_000


def read_classes(files: ModelFiles, model: OnnxSignature, settings: LibrarySettings) -> None:
    config, output = files.config(), model.output("logits") or model.outputs[0]
    shape = (VARIABLE, VARIABLE) if output.shape is None else output.shape
    architectures = config.get("architectures") or ()
    is_by_token = len(shape) == 3 and any(_TOKEN_HEAD in name for name in architectures)
    if not (config and (len(shape) == 2 or is_by_token)):
        return
    width, names = shape[-1], label_names(config)
    has_head = is_by_token or any(head in name for head in _HEADS for name in architectures)
    if output.name == "logits" and has_head and not names and width <= _MOST_UNNAMED:
        # Transformers saves no labels while they are the two that it starts with.
        names = [f"LABEL_{index}" for index in range(2 if width == VARIABLE else width)]

    # Many configs list labels that their model never had, so the output must bear them out.
    is_classifier = bool(names) and output.name == "logits" and (has_head or not architectures)
    if width == len(names) or (is_classifier and width == VARIABLE):
        settings.keys |= {"labels": names, **dict.fromkeys(SCORING, "auto")}
        settings.keys["labels_output"] = None if output is model.outputs[0] else output.name
    elif is_classifier:
        what = f"config.json has {len(names)} labels, but {output.name!r} has {width} values."
        settings.add_unsupported(what, "labels", "labels")

    own = files.document(SENTENCE_CONFIG)
    is_cross_encoder = own.get("model_type") == "CrossEncoder"
    usual = {"softmax": False} if is_cross_encoder and len(names) > 1 else {}
    try:
        settings.keys |= scoring(config, own.get("activation_fn")) or usual
    except BadConfig as error:
        settings.add_unsupported(str(error), "softmax", *SCORING)


def label_names(config: Document) -> list[str]:
    if isinstance(names := config.get("label_names"), list):  # timm's
        return names
    numbered = config.get("id2label") or {}
    return [numbered[str(index)] for index in range(len(numbered))]
