"""What a model's config says its inputs and outputs mean."""

from duolane.models.config import ModelConfig
from duolane.models.errors import BadInput
from duolane.models.processing.classes import Classifier
from duolane.models.processing.images import ImageReader
from duolane.models.spec import ModelSpec


class Interpreter:
    def __init__(self, config: ModelConfig, spec: ModelSpec, max_pixels: int) -> None:
        """Raises BadConfig if the config does not suit the model."""
        self._images = ImageReader(config.image, spec, max_pixels) if config.image else None
        self.classifier = Classifier(config.labels, config, spec) if config.labels else None

    @property
    def images(self) -> ImageReader:
        if self._images is None:
            raise BadInput(
                "This model has no `image` config, so it takes only tensors. Set one, as in "
                'PATCH /models/{name}/config with {"image": "imagenet"}.'
            )
        return self._images
