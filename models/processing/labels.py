"""Label files: one label to a line, or JSON."""

import re
from collections.abc import Mapping
from typing import Any

from duolane.models.errors import BadConfig
from duolane.models.json_text import decode_text, parse_json_file

_WHAT = "The labels file"

# Not every bracket starts JSON: "[PAD]" and "[unknown]" are labels.
_JSON_START = re.compile(r'\s*(?:[{\[]\s*["{\[]|\[\s*\]|\{\s*\})')

_PROBLEMS = {"regression": "Identity", "multi_label_classification": "Sigmoid"}
_ACTIVATIONS = {
    "Identity": {"softmax": False},
    "Sigmoid": {"multi_label": True},
    "Softmax": {"softmax": True},
}


class Labels(tuple[str, ...]):
    scoring: Mapping[str, object]  # the keys of a config that the file also stands for


def parse_labels(data: bytes) -> Labels:
    text, document = decode_text(data, _WHAT, BadConfig), None
    if _JSON_START.match(text):
        labels = _from_document(
            document := parse_json_file(data, _WHAT, BadConfig, unique_keys=True)
        )
    else:
        labels = [line.strip() for line in re.split(r"\r*\n|\r", text.rstrip())]
        if "" in labels and len(labels) > 1:
            raise BadConfig(
                f"Line {labels.index('') + 1} of the labels file is blank. A label's line is its "
                "class, so remove the line, or name a class that is not used."
            )
    if not any(labels):
        raise BadConfig("The labels file is empty.")
    parsed = Labels(labels)
    parsed.scoring = scoring(document) if isinstance(document, dict) else {}
    if not parsed.scoring and isinstance(document, dict) and "id2label" in document:
        parsed.scoring = {"softmax": "auto", "multi_label": "auto"}  # not the last version's
    return parsed


def scoring(config: dict[str, Any], activation: object = None) -> dict[str, bool]:
    """How logits become scores, by a Transformers config.json. Empty if it is in the usual way.

    A cross-encoder names its `activation`, in that file or in another.
    """
    own = config.get("sentence_transformers")
    activation = (
        activation
        or (own.get("activation_fn") if isinstance(own, dict) else None)
        or config.get("sbert_ce_default_activation_function")
        or _PROBLEMS.get(str(config.get("problem_type")))
    )
    if not activation:
        return {}
    if (keys := _ACTIVATIONS.get(str(activation).rpartition(".")[2])) is None:
        raise BadConfig(f"Duolane cannot apply the model's activation, {activation!r:.100}.")
    return keys


def _from_document(document: Any) -> list[str]:
    """A list, or an object with the classes' numbers as keys, as in a hub's config.json."""
    if isinstance(document, dict):
        document = document.get("id2label", document.get("labels", document))
    if isinstance(document, dict):
        numbers = [str(number) for number in range(len(document))]
        if missing := [number for number in numbers if number not in document]:
            raise BadConfig(
                f"The labels file has no key {missing[0]!r}. Its keys must count from 0."
            )
        document = [document[number] for number in numbers]
    if not isinstance(document, list):
        raise BadConfig(f"The labels must be a list, not {document!r:.40}.")
    labels = []
    for number, entry in enumerate(document):
        # Keras's index of ImageNet pairs an identifier with each name.
        label = entry[-1] if isinstance(entry, list) and entry else entry
        if not isinstance(label, str):
            raise BadConfig(f"Label {number} must be text, not {entry!r:.40}.")
        labels.append(label)
    return labels
