"""The routes that only the page uses. They are not part of the public API."""

from dataclasses import dataclass
from importlib import resources
from typing import Annotated

import msgspec
from fastapi import APIRouter, Depends, FastAPI, Query, Request, Response
from fastapi.responses import FileResponse

from duolane.models.errors import NotFound
from duolane.server.admin.description import Description
from duolane.server.dashboard import live, page
from duolane.server.dashboard.burst import Bursts
from duolane.server.dashboard.graphs import Graphs
from duolane.server.dashboard.history import History
from duolane.server.dashboard.machine import Machine
from duolane.server.dashboard.offer import offer_of
from duolane.server.deployments.deployment import Deployment
from duolane.server.protocols.dependencies import Context, Server
from duolane.server.protocols.permissions import Caller, needs

router = APIRouter(prefix="/dashboard/api", include_in_schema=False)

VERSION = "/models/{name}/versions/{version}"
PHOTO = str(resources.files("duolane.models.zoo") / "cat.jpg")


@dataclass(frozen=True, slots=True)
class Parts:
    history: History
    machine: Machine
    graphs: Graphs
    bursts: Bursts


def mount(app: FastAPI, server: Context) -> None:
    history = History(server.reporter, server.dispatcher, server.metrics)
    parts = Parts(history, Machine(server.stations), Graphs(server), Bursts(server.service))
    app.state.dashboard = parts
    app.include_router(router)
    app.mount("/dashboard/static", page.Files())


async def _parts(request: Request) -> Parts:
    parts: Parts = request.app.state.dashboard
    return parts


Dashboard = Annotated[Parts, Depends(_parts)]


@router.get("/live")
@needs("admin")  # it tells of other callers' requests
async def what_is_new(
    server: Server,
    dashboard: Dashboard,
    caller: Caller,
    since_ms: Annotated[float, Query(ge=0, le=1e15)] = 0,
    model: str | None = None,
) -> Response:
    def is_wanted(name: str) -> bool:
        return model in (None, name) and caller.sees(name)

    sees_all = model is None and caller.models is None
    hardware = await dashboard.machine.hardware()
    news = await live.news(server, dashboard.history, since_ms, None if sees_all else is_wanted)
    models = sorted(filter(caller.sees, server.lifecycle.models))
    return _json(news | {"hardware": hardware, "models": models})


@router.get("/photo")
async def the_sample_photo() -> Response:
    return FileResponse(PHOTO)


@router.get(f"{VERSION}/offer")
async def what_a_version_offers(name: str, version: str, server: Server) -> Response:
    return _json(offer_of(await _loaded(server, name, version)))


@router.post(f"{VERSION}/graph")
@needs("admin", changes=False)
async def a_version_as_it_runs(
    name: str,
    version: str,
    server: Server,
    dashboard: Dashboard,
    precision: str | None = None,
    again: bool = False,
) -> Response:
    deployment = await _loaded(server, name, version)
    if precision and precision not in deployment.variants:
        raise NotFound(f"This version has no {precision!r:.20} variant.")
    chosen = deployment.variants[precision] if precision else deployment
    return _json(await dashboard.graphs.get(chosen, again))


@router.post(f"{VERSION}/tune")
async def tune_a_version_now(name: str, version: str, server: Server) -> Description:
    served = server.lifecycle.find(name, version)
    await server.upkeep.tune_now((await _loaded(server, name, version)).model)
    return server.describe(served)


@router.post(f"{VERSION}/burst")
@needs("admin", changes=False)
async def send_a_burst(
    name: str, version: str, server: Server, dashboard: Dashboard, caller: Caller
) -> Response:
    deployment = await _loaded(server, name, version)
    return _json(await dashboard.bursts.send(name, version, deployment, caller.spend))


async def _loaded(server: Context, name: str, version: str) -> Deployment:
    served = server.lifecycle.find(name, version)
    if served.is_dormant:
        await server.lifecycle.warm(served)
    if served.deployment is None:
        raise served.not_ready()
    return served.deployment


def _json(value: object) -> Response:
    body = msgspec.json.encode(value)
    return Response(body, media_type="application/json", headers={"cache-control": "no-store"})
