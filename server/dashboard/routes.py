"""The page, its files, and the routes that only it uses. They are not part of the public API."""

from pathlib import Path
from typing import Annotated

import msgspec
from fastapi import APIRouter, FastAPI, Query, Request, Response
from fastapi.responses import FileResponse, JSONResponse
from starlette.staticfiles import StaticFiles
from starlette.types import Scope

from duolane.models.errors import NotFound
from duolane.server.admin.description import Describer, Description, TheDescriber
from duolane.server.admin.uploads import Upload
from duolane.server.dashboard import live
from duolane.server.dashboard.burst import PHOTO, Bursts
from duolane.server.dashboard.graphs import Graphs
from duolane.server.dashboard.history import History
from duolane.server.dashboard.machine import Machine
from duolane.server.dashboard.offer import offer_of
from duolane.server.dashboard.state import Listing, State
from duolane.server.deployments.loaded_model import Deployment
from duolane.server.deployments.maintenance import Maintenance
from duolane.server.deployments.versions.index import VersionIndex
from duolane.server.deployments.versions.reconciler import Reconciler
from duolane.server.deployments.versions.states import DORMANT
from duolane.server.protocols.dependencies import (
    TheControl,
    TheGate,
    TheIndex,
    TheReconciler,
    TheSettings,
    provided,
)
from duolane.server.protocols.permissions import NOTHING, Caller, needs, what_the_caller_may_do

FOLDER = Path(__file__).with_name("static")

_POLICY = (
    "default-src 'none'",
    "script-src 'self'",
    "style-src 'self'",
    "img-src 'self' blob:",  # the photo that the user chose
    "connect-src 'self'",
    "base-uri 'none'",
    "form-action 'none'",
    "frame-ancestors 'none'",
    # The browser then refuses to read any string as markup.
    "require-trusted-types-for 'script'",
    "trusted-types 'none'",
)
_HEADERS = {
    "content-security-policy": "; ".join(_POLICY),
    "x-content-type-options": "nosniff",
    "referrer-policy": "no-referrer",
    "cache-control": "no-cache",  # or an upgrade would mix old modules with new
}

router = APIRouter(prefix="/dashboard/api", include_in_schema=False)

VERSION = "/models/{name}/versions/{version}"


def _page() -> Response:
    page = (FOLDER / "index.html").read_bytes()
    return Response(page, media_type="text/html", headers=_HEADERS | {"vary": "accept"})


class Files(StaticFiles):
    def __init__(self) -> None:
        super().__init__(directory=FOLDER)

    async def get_response(self, path: str, scope: Scope) -> Response:
        response = await super().get_response(path, scope)
        response.headers.update(_HEADERS)
        return response


def mount(app: FastAPI) -> None:
    app.state.provided[Listing] = Listing(app.state.provided[Describer])
    app.add_api_route("/", home, include_in_schema=False)
    app.include_router(router)
    app.mount("/dashboard/static", Files())


@needs("public")
async def home(request: Request) -> Response:
    """A page for browsers, and the sign of life that KServe's v1 clients look for."""
    if "text/html" in request.headers.get("accept", ""):
        return _page()
    return JSONResponse({"status": "alive"}, headers={"vary": "accept"})


@router.get("/state")
@needs("public")
async def what_the_pages_follow(
    request: Request,
    response: Response,
    gate: TheGate,
    settings: TheSettings,
    control: TheControl,
    history: Annotated[History, provided(History)],
    listing: Annotated[Listing, provided(Listing)],
    model: str | None = None,
    version: str | None = None,
) -> Response:
    """As /access does, it answers without a valid key too. It then tells of no model."""
    access = await what_the_caller_may_do(request, response, gate, settings)
    is_let_in = access.scope in ("infer", "admin")
    caller = gate.identify(dict(request.headers.raw)) if is_let_in else NOTHING
    jobs = control.uploads.all() if caller.scope == "admin" else []
    # Read before the models, so that an upload that is ready has its version among them.
    uploads = [Upload.of(job).model_dump(mode="json") for job in jobs if caller.sees(job.name)]
    models = await listing.models() if is_let_in else {}
    return _json(
        State(
            access=access.model_dump(),
            models=[described for name, described in models.items() if caller.sees(name)],
            shown=listing.version(model, version) if model and caller.sees(model) else None,
            uploads=uploads,
            max_upload_bytes=settings.max_upload_mib << 20,
            max_body_bytes=settings.max_body_mib << 20,
            ask_again_ms=live.poll_ms(history),
        )
    )


@router.get("/live")
@needs("admin", spends=False)  # it tells of other callers' requests
async def what_is_new(
    index: TheIndex,
    history: Annotated[History, provided(History)],
    machine: Annotated[Machine, provided(Machine)],
    caller: Caller,
    since_ms: Annotated[float, Query(ge=0, le=1e15)] = 0,
    model: str | None = None,
) -> Response:
    def is_wanted(name: str) -> bool:
        return model in (None, name) and caller.sees(name)

    sees_all = model is None and caller.models is None
    hardware = await machine.hardware()
    news = await live.news(index, history, since_ms, None if sees_all else is_wanted)
    return _json(news | {"hardware": hardware})


@router.get("/photo")
async def the_sample_photo() -> Response:
    return FileResponse(str(PHOTO))


@router.get(f"{VERSION}/offer")
async def what_a_version_offers(
    name: str, version: str, index: TheIndex, reconciler: TheReconciler
) -> Response:
    return _json(offer_of(await _loaded(index, reconciler, name, version)))


@router.post(f"{VERSION}/graph")
@needs("admin", changes=False)
async def a_version_as_it_runs(
    name: str,
    version: str,
    index: TheIndex,
    reconciler: TheReconciler,
    graphs: Annotated[Graphs, provided(Graphs)],
    precision: str | None = None,
    again: bool = False,
) -> Response:
    deployment = await _loaded(index, reconciler, name, version)
    if precision and precision not in deployment.variants:
        raise NotFound(f"This version has no {precision!r:.20} variant.")
    chosen = deployment.variants[precision] if precision else deployment
    return _json(await graphs.get(chosen, again))


@router.post(f"{VERSION}/tune")
async def tune_a_version_now(
    name: str,
    version: str,
    maintenance: Annotated[Maintenance, provided(Maintenance)],
    index: TheIndex,
    reconciler: TheReconciler,
    describer: TheDescriber,
) -> Description:
    entry = index.find(name, version)
    await maintenance.tune_now((await _loaded(index, reconciler, name, version)).model)
    return describer.describe(entry)


@router.post(f"{VERSION}/burst")
@needs("admin", changes=False)
async def send_a_burst(
    name: str,
    version: str,
    index: TheIndex,
    reconciler: TheReconciler,
    bursts: Annotated[Bursts, provided(Bursts)],
    request: Request,
) -> Response:
    deployment = await _loaded(index, reconciler, name, version)
    return _json(await bursts.send(name, version, deployment, dict(request.headers.raw)))


async def _loaded(
    index: VersionIndex, reconciler: Reconciler, name: str, version: str
) -> Deployment:
    entry = index.find(name, version)
    if entry.state is DORMANT:
        await reconciler.warm(entry)
    if entry.deployment is None:
        raise entry.not_ready()
    return entry.deployment.current()


def _json(value: object) -> Response:
    body = msgspec.json.encode(value)
    return Response(body, media_type="application/json", headers={"cache-control": "no-store"})
