"""Chooses a model's readers and its task from its config."""

import numpy as np

from duolane.models.config import ModelConfig, TextConfig
from duolane.models.errors import BadConfig, BadInput, TooLarge
from duolane.models.processing.images import ImageReader
from duolane.models.processing.language import Language
from duolane.models.processing.media import (
    NO_OPTIONS,
    Images,
    Media,
    Pairs,
    Prepared,
    Reader,
    TokenIds,
)
from duolane.models.processing.synthetic import HOW_TO_EXPORT, why_no_decoder
from duolane.models.processing.tasks import choose_task
from duolane.models.processing.tasks.base import Task
from duolane.models.processing.tasks.ranking import Ranker
from duolane.models.processing.text import (
    IdReader,
    PairReader,
    TextReader,
    declared_length,
    token_input,
)
from duolane.models.processing.tokenizer import Tokenizer
from duolane.models.spec import VARIABLE, ModelSpec, Shapes

_NO_IMAGES = (
    "This model has no `image` config, so it takes no pictures. Set one, as in "
    'PATCH /models/{name}/config with {"image": "imagenet"}.'
)
_NO_TOKENIZER = "Upload the model with its tokenizer.json, as in -F tokenizer=@tokenizer.json."


class Interpreter:
    def __init__(
        self, config: ModelConfig, spec: ModelSpec, max_pixels: int, tokenizer: Tokenizer | None
    ) -> None:
        """Raises BadConfig if the config does not suit the model."""
        self.images = ImageReader(config.image, spec, max_pixels) if config.image else None
        _check_text(config, spec, tokenizer is not None)
        self.task = task = choose_task(config, spec)
        self.texts: TextReader | None = None
        self._no_texts = f"This model has no tokenizer, so it takes no text. {_NO_TOKENIZER}"
        if tokenizer:
            try:
                has_spans = bool(task and task.needs_spans)
                self.texts = TextReader(config.text or TextConfig(), spec, tokenizer, has_spans)
            except BadConfig as error:
                if config.text:
                    raise
                self._no_texts = str(error)  # it came along in a folder, and tensors still work
        self.ranker = Ranker.of(config, spec, task) if self.texts else None
        generate = config.generate
        self.language = Language(generate, tokenizer) if generate and tokenizer else None

    def reader(self, media: Media) -> Reader:
        reader = self._reader(media)
        if not media.items:
            raise BadInput(f"The request has no {reader.noun}: its list is empty.")
        if len(media.items) > reader.most_items:
            raise TooLarge(
                f"The request has {len(media.items)} {reader.noun}s, and this model takes "
                f"{reader.most_items} at most. Send them in several requests."
            )
        return reader

    def rehearse(self, outputs: Shapes, tokens: int) -> None:
        """Raises BadConfig if the task would fail on these shapes for one picture or text."""
        if self.task and (self.images or self.texts):
            _rehearse(self.task, self.images, outputs, tokens)

    def _reader(self, media: Media) -> Reader:
        if isinstance(media, Images):
            if self.images is None:
                raise BadInput(_NO_IMAGES)
            return self.images
        if self.texts is None:
            raise BadInput(self._no_texts)
        if isinstance(media, Pairs | TokenIds) and self.task and self.task.needs_spans:
            raise BadInput(f"This model's task is {self.task.name}, which takes single texts.")
        if isinstance(media, Pairs):
            return PairReader(self.texts)
        return IdReader(self.texts) if isinstance(media, TokenIds) else self.texts


def check_config(config: ModelConfig, spec: ModelSpec, has_tokenizer: bool) -> None:
    """The checks of `Interpreter` that need no loaded tokenizer. Raises BadConfig."""
    config.listed_shapes(spec)
    images = ImageReader(config.image, spec, max_pixels=0) if config.image else None
    _check_text(config, spec, has_tokenizer)
    if (task := choose_task(config, spec)) is None:
        return
    known = 2 if task.needs_spans else 1  # axes that an item decides: rows, and then tokens
    shapes = {tensor.name: tensor.shape or () for tensor in spec.outputs}
    is_declared = all(shape[known:] and VARIABLE not in shape[known:] for shape in shapes.values())
    if is_declared and (images or (has_tokenizer and token_input(spec.inputs))):
        _rehearse(task, images, shapes, tokens=1)


def _rehearse(task: Task, images: ImageReader | None, outputs: Shapes, tokens: int) -> None:
    """An axis that is variable or empty counts as 1, or a detector would have nothing to check."""
    zeros = {
        name: np.broadcast_to(np.float32(0), [max(side, 1) for side in shape])
        for name, shape in outputs.items()
    }
    task.result(images.example() if images else Prepared({}, tokens=tokens), zeros, NO_OPTIONS)


def _check_text(config: ModelConfig, spec: ModelSpec, has_tokenizer: bool) -> None:
    if config.text and not has_tokenizer:
        raise BadConfig(f"`text` needs a tokenizer. {_NO_TOKENIZER}")
    if config.text:
        declared_length(config.text, spec)
    if config.generate and not config.generate.context:
        raise BadConfig("`generate` needs `context`, which none of the model's files gives.")
    if config.generate and not has_tokenizer:
        raise BadConfig(f"`generate` needs a tokenizer. {_NO_TOKENIZER}")
    if config.generate and (reason := why_no_decoder(spec.inputs, spec.outputs)):
        raise BadConfig(
            f"The config has `generate`, but the model cannot: {reason}. {HOW_TO_EXPORT} Or "
            "set `generate` to null."
        )
