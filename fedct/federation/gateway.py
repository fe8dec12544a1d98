"""The coordinator's one open port: TLS, the roster, and a fixed list of paths."""

import base64
import logging
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import uvicorn
from starlette.concurrency import run_in_threadpool
from starlette.requests import ClientDisconnect, Request
from starlette.responses import PlainTextResponse, Response
from starlette.types import Message, Receive, Scope, Send

from fedct.errors import InputError
from fedct.federation.address import Address
from fedct.federation.certificates import Authority, is_signed
from fedct.federation.envelope import CHUNK_BYTES
from fedct.federation.messages import (
    ENROL_PATH,
    KEY_HEADER,
    REPORT_PATH,
    SIGNATURE_HEADER,
    Enrolment,
    Refusal,
    Report,
)
from fedct.federation.records import NewerVersionError
from fedct.federation.roster import RosterFile
from fedct.federation.superlink import FLEET_KEY_HEADER, SuperLink

_SMALL_BODY_BYTES = 64 * 1024
# Paths are matched as the bytes that arrived, so `..`, escapes and doubled slashes match nothing.
_BODY_LIMITS = {
    ENROL_PATH.encode(): _SMALL_BODY_BYTES,
    REPORT_PATH.encode(): _SMALL_BODY_BYTES,
    b"/v1/fleet/activate-node": _SMALL_BODY_BYTES,
    b"/v1/fleet/deactivate-node": _SMALL_BODY_BYTES,
    b"/v1/fleet/send-node-heartbeat": _SMALL_BODY_BYTES,
    b"/v1/fleet/pull-messages": _SMALL_BODY_BYTES,
    b"/v1/fleet/pull-object": _SMALL_BODY_BYTES,
    b"/v1/fleet/push-messages": 4 * _SMALL_BODY_BYTES,
    b"/v1/fleet/push-object": CHUNK_BYTES + 4 * _SMALL_BODY_BYTES,
}
_KEEP_ALIVE_S = 60
_SHUTDOWN_S = 3


class Gateway:
    """An ASGI app. It names each caller from the roster, then passes Fleet calls to the SuperLink."""

    def __init__(self, link: SuperLink, roster: RosterFile, on_report: Callable[[str, Report], None]) -> None:
        self._link, self._roster, self._on_report = link, roster, on_report

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        try:
            response = _screen(request) or await self._answer(request, send)
        except Refusal as refusal:
            response = PlainTextResponse(refusal.code, 403)
        except ClientDisconnect:
            return
        if response is not None:
            await response(scope, receive, send)

    async def _answer(self, request: Request, send: Send) -> Response | None:
        path = request.scope["path"]
        if path in (ENROL_PATH, REPORT_PATH):
            key, body = _key(request, KEY_HEADER), await request.body()
            if not is_signed(key, path.encode() + body, request.headers.get(SIGNATURE_HEADER, "")):
                raise Refusal("malformed")
            await run_in_threadpool(self._accept, path, key, body)
            return Response(status_code=204)
        key = _key(request, FLEET_KEY_HEADER)
        self._link.admit(self._site(key), key)

        async def send_and_notify(message: Message) -> None:
            await send(message)
            self._link.changed.set()

        await self._link.app(request.scope, request.receive, send_and_notify)
        return None

    def _accept(self, path: str, key: str, body: bytes) -> None:
        try:
            record = (Enrolment if path == ENROL_PATH else Report).decode(body, path)
        except InputError as error:
            raise Refusal("newer_version" if isinstance(error, NewerVersionError) else "malformed") from None
        if isinstance(record, Enrolment):
            self._roster.enrol(record.site, record.token, key)
        else:
            self._on_report(self._site(key), record)

    def _site(self, key: str) -> str:
        if (site := self._roster.site_with(key)) is None:
            raise Refusal("unknown_site")
        return site

    @contextmanager
    def serving(self, listener: socket.socket, authority: Authority) -> Iterator[None]:
        """Serve from a thread for the length of the block."""
        config = uvicorn.Config(
            self,
            ssl_context_factory=lambda *_: authority.server_context(self._roster.hosts),
            lifespan="off",
            ws="none",
            http="h11",  # unlike httptools, it bounds the size of the headers
            proxy_headers=False,
            server_header=False,
            log_config=None,
            log_level=logging.ERROR,
            access_log=False,
            timeout_keep_alive=_KEEP_ALIVE_S,
            timeout_graceful_shutdown=_SHUTDOWN_S,
        )
        config.load()
        logging.getLogger("uvicorn.error").addFilter(_is_news)
        server = uvicorn.Server(config)
        thread = threading.Thread(target=server.run, args=([listener],), name="gateway", daemon=True)
        thread.start()
        try:
            yield
        finally:
            self._link.release_polls()
            server.should_exit = True
            thread.join(2 * _SHUTDOWN_S)


def listen(address: Address) -> socket.socket:
    family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
    try:
        listener = socket.create_server((address.host, address.port), family=family)
    except OSError as error:
        raise InputError(
            f"Cannot listen on {address}: {error.strerror}. Choose another port with --address HOST:PORT."
        ) from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def _is_news(record: logging.LogRecord) -> bool:
    """A site that is training does not acknowledge the end of its connection, which is no fault."""
    return "graceful shutdown exceeded" not in str(record.msg)


def _screen(request: Request) -> Response | None:
    """Turn away, unread, whatever is not a call of a known path with a body of a declared, modest size."""
    limit = _BODY_LIMITS.get(request.scope["raw_path"])
    if limit is None or request.method != "POST" or request.scope["query_string"]:
        status = 404
    elif "content-length" not in request.headers or "transfer-encoding" in request.headers:
        status = 411
    elif int(request.headers["content-length"]) > limit:
        status = 413
    else:
        # Flower decides what to authenticate from a URL that it rebuilds with the caller's Host header.
        request.scope["headers"] = [header for header in request.scope["headers"] if header[0] != b"host"]
        return None
    return Response(status_code=status)


def _key(request: Request, header: str) -> str:
    try:
        return base64.b64decode(request.headers.get(header, ""), validate=True).decode()
    except ValueError:
        raise Refusal("malformed") from None
