"""The client's side of an upload: sends a source's files, and tells how it went."""

import json
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, Self

import httpx
from rich.console import Console
from rich.progress import DownloadColumn, Progress

from duolane.models.errors import BadInput
from duolane.models.importers.source import Source
from duolane.models.library import Document
from duolane.server.cli.remote import Remote


class Uploader:
    def __init__(self, remote: Remote) -> None:
        self._url = remote.url
        self._client = remote.client()
        self._ask = partial(remote.ask, self._client)
        self._console = Console(stderr=True, markup=False, highlight=False, soft_wrap=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._client.close()

    def check(self, name: str) -> None:
        """That the server is there and will take this model, before minutes go on converting."""
        self._ask("GET", "/access", params={"upload": name})

    def send(
        self, name: str, source: Source, samples: Path | None, activate: bool, has_config: bool
    ) -> None:
        single = {"labels": source.labels, "tokenizer": source.tokenizer, "samples": samples}
        for field, path in single.items():
            if path and not path.stat().st_size:
                raise BadInput(f"The {field} file, {path}, is empty.")
        keys = self._config(name, source, has_config)
        for note in source.notes:
            self._console.print(note)
        parts = [
            ("model", "model", source.model),
            *(("data", location, path) for location, path in source.data.items()),
            *((field, field, path) for field, path in single.items() if path),
        ]
        config = None if keys is None else {"config": json.dumps(keys)}
        with ExitStack() as stack:
            files = [(f, (n, stack.enter_context(path.open("rb")))) for f, n, path in parts]
            form = httpx.Request("POST", "", data=config, files=files)
            response = self._post(f"/models/{name}", form, activate)
        self._report(response.json(), is_new=response.status_code == httpx.codes.CREATED)

    def _config(self, name: str, source: Source, has_config: bool) -> Document | None:
        """If the user gives none, the newest version's is kept where the library is silent."""
        library = source.library.beside(bool(source.tokenizer), bool(source.labels))
        if source.config or has_config:
            return library.under(source.config).config()
        return library.over(self._newest_config(name)).config() if library else None

    def _newest_config(self, name: str) -> Document:
        models = self._ask("GET", "/models").json()["models"]
        numbers = [n for model in models if model["name"] == name for n in model["versions"]]
        for number in sorted(numbers, reverse=True):
            described = self._ask("GET", f"/models/{name}/versions/{number}").json()
            if described["state"] != "failed":
                return dict(described["config"])
        return {}

    def _post(self, path: str, form: httpx.Request, activate: bool) -> httpx.Response:
        columns = (*Progress.get_default_columns(), DownloadColumn())
        with Progress(*columns, console=self._console) as progress:
            sending = progress.add_task("Uploading", total=int(form.headers["content-length"]))

            def pieces() -> Iterator[bytes]:
                assert isinstance(form.stream, httpx.SyncByteStream)
                for piece in form.stream:
                    yield piece
                    progress.advance(sending, len(piece))
                progress.update(sending, description="Warming both lanes")

            params = {} if activate else {"activate": "false"}
            return self._ask("POST", path, content=pieces(), headers=form.headers, params=params)

    def _report(self, described: dict[str, Any], is_new: bool) -> None:
        name, version = described["name"], described["version"]
        print(f"{name} version {version} is {'ready' if is_new else 'there already, and ready'}.")
        for mode, lane in described["lanes"].items():
            ms = lane.get("ms") or lane.get("ms_by_batch", {}).get("1")
            print(f"  {mode} lane: {lane['backend']}" + (f", {ms:.3g} ms" if ms else ""))
        path = f"/models/{name}"
        steering = self._ask("GET", f"{path}/aliases").json().get("default")
        if "default" not in described["aliases"] and (steering or described["staged"]):
            print(f"It gets only the requests that name it, until {path}/aliases/default does.")
            path += f"/versions/{version}"
        print(f"  {self._url}{path}/predict")
