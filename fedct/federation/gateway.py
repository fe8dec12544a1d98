"""The coordinator's one open port: TLS, the roster, a fixed list of paths, and limits on size and rate."""

import asyncio
import base64
import logging
import math
import socket
import threading
import time
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from tempfile import SpooledTemporaryFile
from typing import IO

import uvicorn
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import PlainTextResponse, Response, StreamingResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from fedct.errors import InputError
from fedct.federation.address import Address
from fedct.federation.certificates import Authority, is_signed
from fedct.federation.envelope import CHUNK_BYTES
from fedct.federation.messages import (
    COMPARISON_PATH,
    ENQUIRY_PATH,
    ENROL_PATH,
    GREET_PATH,
    KEY_HEADER,
    OFFER_PATH,
    PROTOCOL,
    PROTOCOL_HEADER,
    REPORT_PATH,
    SIGNATURE_HEADER,
    TIME_HEADER,
    Refusal,
)
from fedct.federation.rate_limit import RateLimit
from fedct.federation.roster import RosterFile
from fedct.federation.superlink import FLEET_KEY_HEADER, TRANSFERS, SuperLink
from fedct.storage.atomic_write import is_disk_full

log = logging.getLogger(__name__)

_SMALL_BODY_BYTES = 64 * 1024
_MODEL_PATHS = (ENQUIRY_PATH, OFFER_PATH)
_OWN_PATHS = (GREET_PATH, ENROL_PATH, REPORT_PATH, COMPARISON_PATH, *_MODEL_PATHS)
# Paths are matched as the bytes that arrived, so `..`, escapes and doubled slashes match nothing.
_BODY_LIMITS = {
    **{path.encode(): _SMALL_BODY_BYTES for path in _OWN_PATHS},
    COMPARISON_PATH.encode(): 8 * _SMALL_BODY_BYTES,  # a thousand sites
    b"/v1/fleet/activate-node": _SMALL_BODY_BYTES,
    b"/v1/fleet/deactivate-node": _SMALL_BODY_BYTES,
    b"/v1/fleet/send-node-heartbeat": _SMALL_BODY_BYTES,
    b"/v1/fleet/pull-messages": _SMALL_BODY_BYTES,
    b"/v1/fleet/pull-object": _SMALL_BODY_BYTES,
    b"/v1/fleet/push-messages": 4 * _SMALL_BODY_BYTES,
    b"/v1/fleet/push-object": CHUNK_BYTES + 4 * _SMALL_BODY_BYTES,
}
_NEWS = ("activate-node", "push-messages", "push-object")  # calls after which the round loop has work
_TRANSFERS_AT_ONCE = 2
_WARN_EVERY_S = 600
_PIECE_BYTES = 256 * 1024
_KEEP_ALIVE_S = 60
_SILENCE_S = 60  # in the middle of a request
_SHUTDOWN_S = 1


class Gateway:
    """An ASGI app. It names each caller from the roster, then passes Fleet calls to the SuperLink.

    Large bodies wait on disk while they cross the network, so a slow site holds up neither memory nor others.
    """

    def __init__(
        self,
        link: SuperLink,
        roster: RosterFile,
        answer_own: Callable[[str, str, bytes], bytes],
        spool: Path,
        model_bytes: Callable[[], int],
    ) -> None:
        """`answer_own` takes the path, the key that signed and the body of a call that is not Flower's.

        `model_bytes` gives the size of the largest final model.
        """
        self._model_bytes = model_bytes
        self._link, self._roster, self._answer_own, self._spool = link, roster, answer_own, spool
        self._site_rate, self._stranger_rate = (
            RateLimit(per_s=200, burst=2000),
            RateLimit(per_s=10, burst=200),
        )
        self._transfers = ThreadPoolExecutor(_TRANSFERS_AT_ONCE, "transfer")
        self._warned_s = -math.inf

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_time(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message["headers"], (TIME_HEADER.encode(), b"%.3f" % time.time())]
            await send(message)

        # On a full disk, closing the buffer fails too.
        with suppress(OSError), SpooledTemporaryFile(_SMALL_BODY_BYTES, dir=str(self._spool)) as buffer:
            try:
                response = await self._answer(Request(scope, receive), buffer)
            except Refusal as refusal:
                response = PlainTextResponse(refusal.code, 403)
            except HTTPException as error:
                response = Response(status_code=error.status_code)
            except ClientDisconnect:
                return
            except TimeoutError:
                response = Response(status_code=408, headers={"connection": "close"})
            except OSError as error:
                if time.monotonic() > self._warned_s + _WARN_EVERY_S:
                    log.warning("Cannot store what a site sent: %s. The sites keep trying.", error)
                    self._warned_s = time.monotonic()
                response = Response(status_code=507 if is_disk_full(error) else 500)
            await response(scope, receive, send_with_time)
        if scope["path"].endswith(_NEWS):
            self._link.changed.set()

    async def _answer(self, request: Request, buffer: IO[bytes]) -> ASGIApp:
        path = request.scope["path"]
        key = _key(request, KEY_HEADER if path in _OWN_PATHS else FLEET_KEY_HEADER)
        site = self._roster.site_with(key)
        # With the address in it, nobody elsewhere can use up a site's allowance by quoting its public key.
        caller = (request.client and request.client.host, site)
        if not (self._site_rate if site else self._stranger_rate).allows(caller, time.monotonic()):
            return Response(status_code=429, headers={"retry-after": "1", "connection": "close"})
        if refused := _screen(request, self._model_bytes() if path == OFFER_PATH else 0):
            return refused
        _require_protocol(request)

        def answer_own(body: bytes) -> bytes:
            if not is_signed(key, path.encode() + body, request.headers.get(SIGNATURE_HEADER, "")):
                raise Refusal("malformed")
            return self._answer_own(path, key, body)

        if path in _OWN_PATHS and path not in _MODEL_PATHS:
            body = b"".join([part async for part in _parts(request)])
            return Response(await run_in_threadpool(answer_own, body))
        if site is None:
            raise Refusal("unknown_site")
        if path in _MODEL_PATHS:
            return await self._transfer(request, buffer, answer_own)
        self._link.admit(site, key)
        if path in TRANSFERS:
            return await self._transfer(request, buffer, partial(self._link.transfer, request))
        return self._link.app

    async def _transfer(
        self, request: Request, buffer: IO[bytes], answer_to: Callable[[bytes], bytes]
    ) -> Response:
        """`buffer` holds the request as it comes in, and then the answer as it goes out."""

        def exchange() -> int:
            buffer.seek(0)
            answer = answer_to(buffer.read())
            buffer.seek(0)
            buffer.write(answer)
            buffer.truncate()
            buffer.seek(0)
            return len(answer)

        async def pieces() -> AsyncIterator[bytes]:
            while piece := buffer.read(_PIECE_BYTES):
                yield piece

        async for part in _parts(request):
            buffer.write(part)
        size = await asyncio.wrap_future(self._transfers.submit(exchange))
        return StreamingResponse(
            pieces(), headers={"content-length": str(size)}, media_type="application/protobuf"
        )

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
            thread.join(5 * _SHUTDOWN_S)
            self._transfers.shutdown()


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


def _screen(request: Request, weights_bytes: int) -> Response | None:
    """Turn away, unread, whatever is not a call of a known path with a body of a declared, modest size."""
    limit = _BODY_LIMITS.get(request.scope["raw_path"])
    if limit is None or request.method != "POST" or request.scope["query_string"]:
        status = 404
    elif "content-length" not in request.headers or "transfer-encoding" in request.headers:
        status = 411
    elif int(request.headers["content-length"]) > limit + weights_bytes:
        status = 413
    else:
        # Flower decides what to authenticate from a URL that it rebuilds with the caller's Host header.
        request.scope["headers"] = [header for header in request.scope["headers"] if header[0] != b"host"]
        return None
    return Response(status_code=status)


def _require_protocol(request: Request) -> None:
    spoken = request.headers.get(PROTOCOL_HEADER, "1")  # the first sent no header
    if spoken != str(PROTOCOL):
        raise Refusal("older_version" if spoken in map(str, range(PROTOCOL)) else "newer_version")


async def _parts(request: Request) -> AsyncIterator[bytes]:
    stream = request.stream()
    while part := await asyncio.wait_for(anext(stream), _SILENCE_S):
        yield part


def _key(request: Request, header: str) -> str:
    """Empty if there is none."""
    try:
        return base64.b64decode(request.headers.get(header, ""), validate=True).decode()
    except ValueError:
        return ""
