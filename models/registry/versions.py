"""What is stored of a model: its immutable versions, their variants, and its routing."""

import hashlib
import json
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

from pydantic import BaseModel, ConfigDict, Field

from duolane.models.config import ModelConfig
from duolane.models.registry.routing import Routing

NO_FILE = ""


class Contents(BaseModel):
    """The files and the config of a version. Files are named by their SHA-256."""

    model_config = ConfigDict(frozen=True)

    file: str  # NO_FILE for a pipeline
    config: ModelConfig
    samples: str | None = None
    companions: dict[str, str] = {}  # external data and the tokenizer, by their own names

    @property
    def blobs(self) -> set[str]:
        return {blob for blob in (self.file, self.samples, *self.companions.values()) if blob}

    @property
    def digest(self) -> str:
        """One hash of the model and all its companions."""
        files = json.dumps([self.file, self.companions], sort_keys=True)
        return hashlib.sha256(files.encode()).hexdigest()


UNREADABLE = Contents(file=NO_FILE, config=ModelConfig())


class Version(BaseModel):
    model_config = ConfigDict(frozen=True)

    name: str
    number: int
    created: datetime
    contents: Contents
    staged: bool = False  # takes only the requests that name it, until it is activated
    unchecked: bool = False  # stored before it was loaded, so it may never have been able to serve
    mounted: bool = Field(default=False, exclude=True)  # from the model repository, not the store
    fault: str | None = Field(default=None, exclude=True)  # why its contents are UNREADABLE

    @property
    def needs_checking(self) -> bool:
        """Whether loading it is to be as strict as an upload, since none has accepted it."""
        return self.unchecked or (self.mounted and self.contents.config.pipeline is not None)


class Variant(BaseModel):
    """A version in another precision."""

    model_config = ConfigDict(frozen=True)

    file: str
    report: dict[str, Any]
    of: str  # the digest of the files that it was made from

    def contents(self, base: Contents) -> Contents:
        return base.model_copy(update={"file": self.file})


@dataclass(slots=True)
class StoredModel:
    versions: dict[int, Version] = field(default_factory=dict)
    variants: dict[int, dict[str, Variant]] = field(default_factory=dict)  # by number and precision
    routing: Routing = field(default_factory=Routing)
