"""What every request passes before any of its body is read: the token, its origin, its size."""

import hmac
import time

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from topwork.service.server.error_responses import answer_to
from topwork.service.server.jobs import HTTPError
from topwork.service.server.settings import MAX_REQUEST_BYTES

OPEN_PATHS = ("/healthz", "/sign-in")
MAX_OPEN_BYTES = 2**12
UPLOAD_PATHS = ("/v1/jobs", "/uploads", "/batches")
SESSION_SECONDS = 7 * 24 * 3600
SAFETY_HEADERS = [
    (b"x-content-type-options", b"nosniff"),
    (b"x-frame-options", b"SAMEORIGIN"),
    (b"referrer-policy", b"same-origin"),
    (b"cache-control", b"no-store"),
]


class Token:
    def __init__(self, secret: str) -> None:
        self._secret = secret.encode()
        self.cookie = f"topwork_{self._signed('cookie')[-8:]}"
        """Its own name, since the servers on a host's ports share their cookies."""

    def matches(self, given: str) -> bool:
        return hmac.compare_digest(given.strip().encode(errors="replace"), self._secret)

    def new_session(self) -> str:
        """For a cookie, which then does not give the token away."""
        return self._signed(str(int(time.time()) + SESSION_SECONDS))

    def accepts_session(self, cookie: str) -> bool:
        end = cookie.partition(".")[0]
        is_ours = hmac.compare_digest(cookie.encode(), self._signed(end).encode())
        return is_ours and int(end) > time.time()

    def _signed(self, text: str) -> str:
        return f"{text}.{hmac.new(self._secret, text.encode(), 'sha256').hexdigest()}"


class AuthMiddleware:
    def __init__(self, app: ASGIApp, token: Token, most_upload_bytes: int) -> None:
        self._app, self._token, self._most_upload_bytes = app, token, most_upload_bytes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        request, limit, received = Request(scope), self._limit(scope["path"]), 0

        async def receive_within_limit() -> Message:
            nonlocal received
            message = await receive()
            if (received := received + len(message.get("body", b""))) > limit:
                raise HTTPException(413, _too_large(limit))  # FastAPI lets no other kind through.
            return message

        async def send_safely(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message["headers"], *SAFETY_HEADERS]
            await send(message)

        try:
            self._admit(request)
            if int(request.headers.get("content-length", 0)) > limit:
                raise HTTPError(413, _too_large(limit))
        except HTTPError as refusal:
            return await answer_to(request, refusal)(scope, receive, send_safely)
        return await self._app(scope, receive_within_limit, send_safely)

    def _limit(self, path: str) -> int:
        if path in OPEN_PATHS:
            return MAX_OPEN_BYTES
        return self._most_upload_bytes if path in UPLOAD_PATHS else MAX_REQUEST_BYTES

    def _admit(self, request: Request) -> None:
        if request.scope["path"] in OPEN_PATHS:
            return
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        if scheme.lower() == "bearer" and self._token.matches(given):
            return
        if not self._token.accepts_session(request.cookies.get(self._token.cookie, "")):
            raise HTTPError(401, "Send the server's token, as Authorization: Bearer TOKEN.")
        if request.method not in ("GET", "HEAD") and not _is_from_our_page(request.headers):
            raise HTTPError(403, "This request did not come from Topwork's own page.")


def _is_from_our_page(headers: Headers) -> bool:
    """Browsers send Sec-Fetch-Site only over TLS and to loopback, and Origin with every POST."""
    if site := headers.get("sec-fetch-site"):
        return site == "same-origin"
    return headers.get("origin", "").partition("://")[2] == headers.get("host")


def _too_large(limit: int) -> str:
    return f"The request is over the limit of {limit / 2**20:,.4g} MiB."
