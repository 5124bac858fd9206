"""The server that a command talks to, with its key and its certificate authority."""

import re
import ssl
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Self

from typer import Option

from duolane.models.errors import BadInput

if TYPE_CHECKING:
    import httpx

LOCAL = "http://127.0.0.1:8000"
CONNECT_S = 10

Url = Annotated[str, Option(help="The server.")]
Key = Annotated[
    str | None,
    Option(
        "--api-key",
        envvar="DUOLANE_API_KEY",
        help="For a server with keys. Prefer the variable: other users can see a flag.",
    ),
]
CaFile = Annotated[
    Path | None,
    Option(
        "--ca-file",
        envvar="DUOLANE_CA_FILE",
        help="A PEM certificate to trust for https, in place of the usual authorities.",
    ),
]


class Remote:
    def __init__(self, url: str, key: str | None = None, ca_file: Path | None = None) -> None:
        self.url = (url if "://" in url else f"http://{url}").rstrip("/")
        self.key = (key or "").strip().lstrip("\ufeff") or None
        self.ca_file = ca_file
        if self.key and not re.fullmatch(r"[!-~]+", self.key):
            raise BadInput("--api-key must be the key alone: visible ASCII, with no spaces.")

    def trust(self) -> ssl.SSLContext | None:
        """A TLS context that trusts --ca-file, or None for the usual authorities."""
        try:
            return ssl.create_default_context(cafile=self.ca_file) if self.ca_file else None
        except OSError as error:
            raise BadInput(f"--ca-file {self.ca_file} cannot be read as PEM: {error}.") from error

    def __enter__(self) -> Self:
        import httpx

        try:
            self._client = httpx.Client(
                base_url=self.url,
                headers={"authorization": f"Bearer {self.key}"} if self.key else None,
                verify=self.trust() or True,
                # Only connecting is timed: the server has its own limit on preparing a model.
                timeout=httpx.Timeout(None, connect=CONNECT_S),
            )
        except httpx.InvalidURL as error:
            raise BadInput(f"--url {self.url!r} is not like http://HOST:PORT: {error}.") from error
        return self

    def __exit__(self, *_: object) -> None:
        self._client.close()

    def ask(self, method: str, path: str, **arguments: Any) -> "httpx.Response":
        """Send a request, inside the `with` block. Raises unless it succeeds."""
        import httpx

        from duolane.server.loadgen.wire import no_answer, refusal

        try:
            response = self._client.request(method, path, **arguments)
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            raise no_answer(self.url, error) from error
        if not response.is_success:
            raise refusal(response.status_code, response.content)
        return response

    def check_upload(self, name: str) -> None:
        """Raise if the server is down or will refuse this model, before time is spent on it."""
        self.ask("GET", "/access", params={"upload": name})
