"""Serves the chat page, whose static files are in `assets/`."""

from pathlib import Path

from fastapi import APIRouter, HTTPException, Response

_ASSETS_DIRECTORY = Path(__file__).parent / "assets"
# Not from `mimetypes`: on Windows it reads the registry, where .js can be text/plain, which browsers refuse to run.
_MEDIA_TYPES = {".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_CONTENT_SECURITY_POLICY = [
    "default-src 'none'",
    "script-src 'self'",
    "style-src 'self'",
    "connect-src 'self'",
    "img-src 'self' blob:",  # blob: is for images that the user attached
    "base-uri 'none'",
    "form-action 'none'",
    "frame-ancestors 'none'",
    "require-trusted-types-for 'script'",  # with no policy allowed, no string can be parsed as HTML
    "trusted-types 'none'",
]
_HEADERS = {
    "Content-Security-Policy": "; ".join(_CONTENT_SECURITY_POLICY),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-cache",  # a browser must never mix modules of two ropewalk versions
}

page_router = APIRouter(include_in_schema=False)


def build_page_response() -> Response:
    """Return the chat page's HTML, with its security headers."""
    return Response((_ASSETS_DIRECTORY / "index.html").read_bytes(), media_type="text/html", headers=_HEADERS)


@page_router.get("/assets/{name:path}")
def get_asset(name: str) -> Response:
    """Return the script, stylesheet or icon called `name`, or status 404."""
    for path in _ASSETS_DIRECTORY.rglob("*"):  # `name` is only compared, which prevents path traversal
        if path.relative_to(_ASSETS_DIRECTORY).as_posix() == name and path.suffix in _MEDIA_TYPES:
            return Response(path.read_bytes(), media_type=_MEDIA_TYPES[path.suffix], headers=_HEADERS)
    raise HTTPException(404, "The chat page has no such file.")
