"""What is made of a model's outputs. A new task is a file with a `Task`, and an entry in TASKS."""

from duolane.models.config import ModelConfig
from duolane.models.processing.tasks.base import Task
from duolane.models.processing.tasks.classes import Classifier
from duolane.models.processing.tasks.detections import Detector
from duolane.models.processing.tasks.embeddings import Embedder
from duolane.models.processing.tasks.entities import EntityFinder
from duolane.models.spec import ModelSpec

# The first that the config asks for is the model's.
TASKS: tuple[type[Task], ...] = (Detector, Embedder, EntityFinder, Classifier)


def choose_task(config: ModelConfig, spec: ModelSpec) -> Task | None:
    return next(filter(None, (task.of(config, spec) for task in TASKS)), None)
