"""The console: static pages that call /v1 from the browser."""

from pathlib import Path

from starlette.responses import RedirectResponse, Response
from starlette.staticfiles import StaticFiles
from starlette.types import Receive, Scope, Send

_FILES = "files/"
_HEADERS = {
    # xterm.js writes style elements. No text can become markup, since Trusted Types forbid parsing any.
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self' 'unsafe-inline'; "
    "img-src 'self' blob:; connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'",
    "Cross-Origin-Opener-Policy": "same-origin",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}


class Console:
    def __init__(self) -> None:
        self._files = StaticFiles(directory=Path(__file__).parent / "files")

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        page: str | None = scope["path_params"].get("page")
        response: Response = RedirectResponse("/console/")
        if page is not None:
            response = await self._files.get_response(
                page.removeprefix(_FILES) if page.startswith(_FILES) else "index.html", scope
            )
            # On Windows the registry may call a script plain text, which browsers refuse to run.
            if page.startswith(_FILES) and page.endswith(".js"):
                response.headers["Content-Type"] = "text/javascript; charset=utf-8"
        response.headers.update(_HEADERS)
        await response(scope, receive, send)
