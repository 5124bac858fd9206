"""A store in an S3 bucket. It needs the `s3` extra."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from pathlib import Path

from obstore import exceptions
from obstore.store import S3Store

from duolane.models.errors import SetupError
from duolane.models.registry.store.base import Entry, StoreUnavailable

PART_BYTES = 8 << 20

# An outage should be noticed soon. But a store may make those who create one key wait in turn,
# and a part of a file takes its time.
_RECORD_TIMEOUT = timedelta(seconds=5)
_CREATE_TIMEOUT = timedelta(seconds=15)
_PART_TIMEOUT = timedelta(seconds=60)

_CREDENTIALS = (
    ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"),
    ("AWS_WEB_IDENTITY_TOKEN_FILE", "AWS_ROLE_ARN"),
    ("AWS_CONTAINER_CREDENTIALS_FULL_URI", "AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE"),
    ("AWS_CONTAINER_CREDENTIALS_RELATIVE_URI",),
)


class BucketStore:
    def __init__(self, url: str) -> None:
        """`url` is s3://bucket/prefix. The endpoint and the keys come from AWS's variables."""
        _check_credentials()
        try:
            self._records = _client(url, _RECORD_TIMEOUT, retry_for=timedelta(seconds=2))
            self._creating = _client(url, _CREATE_TIMEOUT, retry_for=timedelta(seconds=2))
            self._files = _client(url, _PART_TIMEOUT, retry_for=timedelta(seconds=10))
        except (exceptions.BaseError, ValueError) as error:
            raise SetupError(f"--store {url} cannot be used: {_summary(error)}") from error

    def create(self, key: str, value: bytes) -> bool:
        with _as_store_errors():
            try:
                self._creating.put(key, value, mode="create")
            except (exceptions.AlreadyExistsError, exceptions.PreconditionError):
                return False
        return True

    def put(self, key: str, file: Path) -> None:
        with _as_store_errors():
            self._files.put(key, file, chunk_size=PART_BYTES, max_concurrency=4)

    def has(self, key: str) -> bool:
        try:
            with _as_store_errors(may_be_absent=True):
                self._records.head(key)
        except FileNotFoundError:
            return False
        return True

    def read(self, key: str) -> bytes:
        with _as_store_errors(may_be_absent=True):
            return bytes(self._records.get(key).bytes())

    def stream(self, key: str) -> Iterator[bytes]:
        with _as_store_errors(may_be_absent=True):
            size = self._records.head(key)["size"]
            for start in range(0, size, PART_BYTES):
                end = min(start + PART_BYTES, size)
                yield bytes(self._files.get_range(key, start=start, end=end))

    def listing(self, folder: str) -> dict[str, Entry]:
        with _as_store_errors():
            found = self._records.list(folder or None).collect()
        return {
            each["path"]: Entry(
                each["size"], each["last_modified"].timestamp(), each["e_tag"] or ""
            )
            for each in found
            if each["path"] not in ("", folder)  # a console's way of showing an empty folder
        }

    def delete(self, key: str) -> None:
        with suppress(FileNotFoundError), _as_store_errors(may_be_absent=True):
            self._records.delete(key)


def _client(url: str, timeout: timedelta, retry_for: timedelta) -> S3Store:
    bucket, _, prefix = url.removeprefix("s3://").partition("/")
    return S3Store(
        bucket,
        prefix=prefix.strip("/") or None,
        disable_bulk_delete=True,  # not every store has it
        # Plain HTTP is used only if the operator names such an endpoint.
        client_options={"allow_http": True, "timeout": timeout},
        retry_config={"max_retries": 4, "retry_timeout": retry_for},
    )


def _check_credentials() -> None:
    """Enforce AWS_EC2_METADATA_DISABLED, which the client ignores if it has no credentials."""
    is_forbidden = os.environ.get("AWS_EC2_METADATA_DISABLED", "").lower() == "true"
    if is_forbidden and not any(all(map(os.environ.get, names)) for names in _CREDENTIALS):
        raise SetupError(
            "--store has no credentials, and AWS_EC2_METADATA_DISABLED rules out the machine's "
            "own. Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY."
        )


@contextmanager
def _as_store_errors(may_be_absent: bool = False) -> Iterator[None]:
    try:
        yield
    except (exceptions.PermissionDeniedError, exceptions.UnauthenticatedError) as error:
        raise StoreUnavailable("refuses this server's credentials", _summary(error)) from error
    except (FileNotFoundError, exceptions.NotFoundError) as error:
        if may_be_absent:
            raise FileNotFoundError from error
        raise StoreUnavailable("has no such bucket", _summary(error)) from error
    except (exceptions.BaseError, OSError) as error:
        # A listing's errors come without their kind.
        problem = "has no such bucket" if "NoSuchBucket" in str(error) else "cannot be reached"
        raise StoreUnavailable(problem, _summary(error)) from error


def _summary(error: Exception) -> str:
    return str(error).partition("\n\nDebug source")[0].replace("\n", " ")[:600]
