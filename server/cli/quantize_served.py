"""Having a server quantize one of its models, and following the job."""

import time
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from urllib.parse import quote

from duolane.models.errors import BadInput
from duolane.models.names import check_name
from duolane.models.quantize.report import Order, Report
from duolane.server.build.messages import Progress, Tell
from duolane.server.cli.remote import Remote

POLL_S = 0.25


def quantize_served(
    remote: Remote, name: str, version: str | None, order: Order, output: Path | None, tell: Tell
) -> Report:
    check_name(name)
    path = f"/models/{name}" + (f"/versions/{quote(version, safe='')}" if version else "")
    which = {"precision": order.precision}
    options = which | {"wait": "none"} | order.floor.model_dump(exclude_none=True)
    with remote.client() as client, ExitStack() as stack:
        ask = partial(remote.ask, client)
        ask("GET", "/access", params={"upload": name})  # a refusal comes before the samples go
        tell(Progress("sending the samples", 0))
        files = [("samples", (n, stack.enter_context(p.open("rb")))) for n, p in order.samples]
        variant = ask("POST", f"{path}/quantize", files=files, params=options).json()
        path = f"/models/{name}/versions/{variant['version']}"
        while progress := variant.get("progress"):
            tell(Progress(progress["step"], progress["share"]))
            time.sleep(POLL_S)
            variant = ask("GET", f"{path}/quantize", params=which).json()
        if variant["state"] != "ready":
            raise BadInput(variant.get("reason") or f"The version is {variant['state']}.")
        if output:
            output.write_bytes(ask("GET", f"{path}/file", params=which).content)
    return Report.model_validate(variant["report"])
