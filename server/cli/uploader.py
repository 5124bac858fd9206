"""The upload that `duolane push` makes, with its progress display and its summary."""

import json
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import httpx
from rich.console import Console
from rich.progress import DownloadColumn, Progress, SpinnerColumn, TimeElapsedColumn

from duolane.models.errors import BadInput
from duolane.models.importers.source import Source
from duolane.models.library import Document
from duolane.server.cli.remote import Remote


@contextmanager
def show_step(step: str) -> Iterator[None]:
    """A spinner and a clock while it lasts. In a log, a line as it starts and one as it ends."""
    console, start = _console(), time.monotonic()
    if not console.is_terminal:
        console.print(f"{step}...")
    columns = (SpinnerColumn(), step, TimeElapsedColumn())
    with Progress(
        *columns, console=console, transient=True, disable=not console.is_terminal
    ) as bar:
        bar.add_task(step, total=None)
        yield
    console.print(f"{step} took {time.monotonic() - start:.0f} s.")


def upload(
    remote: Remote,
    name: str,
    source: Source,
    samples: Path | None,
    activate: bool,
    has_config: bool,
) -> None:
    single = {"labels": source.labels, "tokenizer": source.tokenizer, "samples": samples}
    for field, path in single.items():
        if path and not path.stat().st_size:
            raise BadInput(f"The {field} file, {path}, is empty.")
    keys = _config(remote, name, source, has_config)
    console = _console()
    for note in source.notes:
        console.print(note)
    parts = [
        ("model", "model", source.model),
        *(("data", location, path) for location, path in source.data.items()),
        *((field, field, path) for field, path in single.items() if path),
    ]
    config = None if keys is None else {"config": json.dumps(keys)}
    with ExitStack() as stack:
        files = [(f, (n, stack.enter_context(path.open("rb")))) for f, n, path in parts]
        form = httpx.Request("POST", "", data=config, files=files)
        response = _post(remote, console, f"/models/{name}", form, activate)
    _print_summary(remote, response)


def _console() -> Console:
    return Console(stderr=True, markup=False, highlight=False, soft_wrap=True)


def _config(remote: Remote, name: str, source: Source, has_config: bool) -> Document | None:
    """The user's config over the library's or, without one, the library's over the last one."""
    library = source.library.for_files(bool(source.tokenizer), bool(source.labels))
    if source.config or has_config:
        return library.with_overrides(source.config).config()
    return library.with_defaults(_newest_config(remote, name)).config() if library else None


def _newest_config(remote: Remote, name: str) -> Document:
    models = remote.ask("GET", "/models").json()["models"]
    numbers = [n for model in models if model["name"] == name for n in model["versions"]]
    for number in sorted(numbers, reverse=True):
        described = remote.ask("GET", f"/models/{name}/versions/{number}").json()
        if described["state"] != "failed":
            return dict(described["config"])
    return {}


def _post(
    remote: Remote, console: Console, path: str, form: httpx.Request, activate: bool
) -> httpx.Response:
    columns = (*Progress.get_default_columns(), DownloadColumn())
    with Progress(*columns, console=console) as progress:
        sending = progress.add_task("Uploading", total=int(form.headers["content-length"]))

        def pieces() -> Iterator[bytes]:
            assert isinstance(form.stream, httpx.SyncByteStream)
            for piece in form.stream:
                yield piece
                progress.advance(sending, len(piece))
            progress.update(sending, description="Warming both lanes")

        params = {} if activate else {"activate": "false"}
        return remote.ask("POST", path, content=pieces(), headers=form.headers, params=params)


def _print_summary(remote: Remote, response: httpx.Response) -> None:
    described, is_new = response.json(), response.status_code == httpx.codes.CREATED
    name, version = described["name"], described["version"]
    print(f"{name} version {version} is {'ready' if is_new else 'there already, and ready'}.")
    if generation := described.get("generation"):
        ms = generation["ms_by_streams"]["1"]
        print(f"  generates on {generation['backend']}, {ms:.3g} ms a token")
        if generation["reason"]:
            print(f"  {generation['reason']}")
    for mode, lane in () if generation else described["lanes"].items():
        ms = lane.get("ms") or lane.get("ms_by_batch", {}).get("1")
        print(f"  {mode} lane: {lane['backend']}" + (f", {ms:.3g} ms" if ms else ""))
    path = f"/models/{name}"
    steering = remote.ask("GET", f"{path}/aliases").json().get("default")
    if "default" not in described["aliases"] and (steering or described["staged"]):
        print(f"It gets only the requests that name it, until {path}/aliases/default does.")
        path += f"/versions/{version}"
    if generation:
        chats = "chat/" if described["config"]["generate"].get("chat_template") else ""
        print(f"  {remote.url}/v1/{chats}completions")
    else:
        print(f"  {remote.url}{path}/predict")
