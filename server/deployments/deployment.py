"""One version as it is served: its config, over a loaded model that other versions may share."""

from duolane.models.config import ModelConfig
from duolane.models.processing.interpreter import Interpreter
from duolane.models.spec import Tensors
from duolane.server.background import Background
from duolane.server.deployments.loaded_model import LoadedModel, Routes, model_ids
from duolane.server.deployments.usage import Usage
from duolane.server.scheduling.handling import HandlingTimes


class Deployment:
    def __init__(
        self, label: str, model: LoadedModel, config: ModelConfig, interpreter: Interpreter
    ) -> None:
        self.id = next(model_ids)
        self.label = label
        self.model = model
        self.config = config
        self.interpreter = interpreter
        self.spec = model.spec
        self.precision = model.spec.precision
        self.variants: dict[str, Deployment] = {}  # the same version in other precisions
        self.suits_auto = False  # of a variant: it is both faster and accurate enough
        self.handling = HandlingTimes()
        self.usage = Usage()
        self.background = Background()
        self.users = 0  # requests under way

    @property
    def with_variants(self) -> list["Deployment"]:
        return [self, *self.variants.values()]

    def route(self, inputs: Tensors) -> tuple[Routes, int]:
        """The routes for these inputs, and how many rows they count as."""
        return self.model.route(inputs, self.config.max_batch)
