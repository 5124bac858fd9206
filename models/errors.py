"""Every error that a caller can be told about. Only the API knows their status codes."""

from typing import ClassVar


class DuolaneError(Exception):
    """The message says what is wrong and what to do. `details` join it in the answer."""

    code: ClassVar[str] = "internal"

    def __init__(self, message: str, **details: float) -> None:
        super().__init__(message)
        self.details = details


class BadInput(DuolaneError):
    code = "bad_input"


class OutOfMemory(BadInput):
    """A run on this input needed memory that it could not get."""


class BadModel(DuolaneError):
    code = "bad_model"


class UnsupportedModel(BadModel):
    """A sound model that one backend cannot run. Another backend may."""


class BuildFailed(BadModel):
    """The builder crashed or passed a limit. On a quieter machine it may succeed."""


class BadConfig(DuolaneError):
    code = "bad_config"


class Unauthenticated(DuolaneError):
    code = "unauthenticated"


class Forbidden(DuolaneError):
    code = "forbidden"


class NotFound(DuolaneError):
    code = "not_found"


class Conflict(DuolaneError):
    code = "conflict"


class TooLarge(DuolaneError):
    code = "too_large"


class DeadlineTooTight(DuolaneError):
    code = "deadline_too_tight"


class Overloaded(DuolaneError):
    code = "overloaded"


class DeviceFull(Overloaded):
    """A GPU had no memory left for a load or a run. Evicting other models may make room."""

    def __init__(self, message: str, retry_after_ms: float = 1000) -> None:
        super().__init__(message, retry_after_ms=retry_after_ms)


class RateLimited(DuolaneError):
    code = "rate_limited"


class NotReady(DuolaneError):
    code = "not_ready"


class Damaged(NotReady):
    """A file on this machine no longer matches its checksum."""


class WorkerFailed(DuolaneError):
    code = "worker_failed"


class DeviceLost(WorkerFailed):
    """A GPU's context is dead for this process, so its worker has to be replaced."""


class DeadlineExceeded(DuolaneError):
    code = "deadline_exceeded"


class StorageFull(DuolaneError):
    code = "storage_full"


class SetupError(DuolaneError):
    """The server cannot start as configured. Meant for the operator, so it may name paths."""
