"""GET /docs: Swagger UI, from the copy that the server brings along."""

from importlib import resources

from fastapi import APIRouter
from fastapi.responses import HTMLResponse

from duolane.server.protocols.permissions import needs

router = APIRouter(include_in_schema=False)

_PAGE = (resources.files(__package__) / "page.html").read_text(encoding="utf-8")


@router.get("/docs")
@needs("public")
async def the_docs_page() -> HTMLResponse:
    return HTMLResponse(_PAGE)
