"""Chooses a model's preprocessing and postprocessing from its config."""

from duolane.models.config import ModelConfig, TextConfig
from duolane.models.errors import BadConfig, BadInput, TooLarge
from duolane.models.processing.classes import Classifier
from duolane.models.processing.detections import Detector
from duolane.models.processing.embeddings import Embedder
from duolane.models.processing.images import ImageReader
from duolane.models.processing.media import Images, Media, Presenter, Reader
from duolane.models.processing.text import TextReader, Tokenizer
from duolane.models.spec import ModelSpec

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
        self.texts: TextReader | None = None
        self._no_texts = f"This model has no tokenizer, so it takes no text. {_NO_TOKENIZER}"
        if tokenizer:
            try:
                self.texts = TextReader(config.text or TextConfig(), spec, tokenizer)
            except BadConfig as error:
                if config.text:
                    raise
                self._no_texts = str(error)  # it came along in a folder, and tensors still work
        elif config.text:
            raise BadConfig(f"`text` needs a tokenizer. {_NO_TOKENIZER}")
        self.presenter = _presenter(config, spec)

    def reader(self, media: Media) -> Reader:
        is_images = isinstance(media, Images)
        reader = self.images if is_images else self.texts
        if reader is None:
            raise BadInput(_NO_IMAGES if is_images else self._no_texts)
        if not media.items:
            raise BadInput(f"The request has no {reader.noun}: its list is empty.")
        if len(media.items) > reader.most_items:
            raise TooLarge(
                f"The request has {len(media.items)} {reader.noun}s, and this model takes "
                f"{reader.most_items} at most. Send them in several requests."
            )
        return reader


def _presenter(config: ModelConfig, spec: ModelSpec) -> Presenter | None:
    if config.detect:
        if not config.image:
            raise BadConfig("`detect` needs `image`, which says how the model sees a picture.")
        return Detector(config.detect, config.labels or (), spec)
    if config.text and config.text.embeds:
        if config.labels:
            raise BadConfig("`labels` asks for classes and `text` for an embedding. Choose one.")
        return Embedder(config.text, spec)
    return Classifier(config.labels, config, spec) if config.labels else None
