"""A site's side of the wire. It only ever calls out, and it never asks for an app bundle."""

import base64
import contextlib
import logging
import ssl
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TypeVar

import httpx
from flwr.app import Message
from flwr.app.message import remove_content_from_message
from flwr.common.constant import HEARTBEAT_MIN_INTERVAL
from flwr.common.serde import message_from_proto, message_to_proto
from flwr.proto.fleet_pb2 import (
    ActivateNodeRequest,
    DeactivateNodeRequest,
    PullMessagesRequest,
    PushMessagesRequest,
)
from flwr.proto.heartbeat_pb2 import SendNodeHeartbeatRequest
from flwr.proto.message_pb2 import PullObjectRequest, PushObjectRequest
from flwr.proto.node_pb2 import Node
from flwr.supernode.fleet_http_client import FleetHttpClient
from flwr.supernode.node_auth_http_interceptor import NodeAuthHttpInterceptor

from fedct.errors import FedctError, InputError
from fedct.federation.address import Address
from fedct.federation.certificates import Key, client_context, public_pem, sign
from fedct.federation.envelope import Envelope, join, object_limit, split
from fedct.federation.messages import ENROL_PATH, KEY_HEADER, REPORT_PATH, SIGNATURE_HEADER, Enrolment, Report

log = logging.getLogger(__name__)
T = TypeVar("T")

_TIMEOUT_S = 60
_MAX_RETRY_WAIT_S = 5
_MAX_TASK_VALUES = 2**30  # 4 GiB
_REFUSALS = {
    "unknown_invitation": "refuses this invitation: it was used, replaced or revoked. Ask for a new one",
    "expired_invitation": "says that this invitation has expired. Ask for a new one",
    "unknown_site": "does not accept this site's key: it was revoked or replaced. Ask for a new invitation",
    "unknown_model": "runs a study that did not produce this model. Run 'fedct client join' to get its model",
    "newer_version": "runs an older fedct than this site. Install the same version on both",
}


class UnreachableError(FedctError):
    """The coordinator cannot be reached now, or has restarted. Trying again may help."""


class RefusedError(InputError):
    """The coordinator said no."""

    def __init__(self, address: str, code: str) -> None:
        reason = _REFUSALS.get(code, "refused the request. Check that it runs the same version of fedct")
        super().__init__(f"The coordinator at {address} {reason}.")


class _WithdrawnError(Exception):
    """The coordinator no longer waits for this task."""


@dataclass(frozen=True)
class Endpoint:
    """The coordinator, as one site calls it."""

    address: str
    authority_pem: str
    key: Key

    def post(self, record: Enrolment | Report, on_leaving: Callable[[], object] = lambda: None) -> None:
        """Send a record, signed with the site's key. `on_leaving` runs once the line is open, just before."""
        path, body = ENROL_PATH if isinstance(record, Enrolment) else REPORT_PATH, record.encode()
        headers = {
            KEY_HEADER: base64.b64encode(public_pem(self.key).encode()).decode(),
            SIGNATURE_HEADER: sign(self.key, path.encode() + body),
            "content-length": str(len(body)),
        }

        def content() -> Iterator[bytes]:
            on_leaving()
            yield body

        with _explained(self.address), self._http() as client:
            client.post(
                f"https://{self.address}{path}", content=content(), headers=headers
            ).raise_for_status()

    @contextlib.contextmanager
    def connect(self) -> Iterator["Connection"]:
        """Count as online for the length of the block."""
        signer = NodeAuthHttpInterceptor(self.key, self.key.public_key())
        with self._http() as http:
            client = _FleetClient(self.address, http, signer)
            hello = ActivateNodeRequest(
                public_key=public_pem(self.key).encode(), heartbeat_interval=HEARTBEAT_MIN_INTERVAL
            )
            with _explained(self.address, activating=True):
                node = Node(node_id=client.ActivateNode(hello).node_id)
            stop = threading.Event()
            threading.Thread(target=_beat, args=(client, node, stop), name="heartbeat", daemon=True).start()
            try:
                yield Connection(self.address, client, node)
            finally:
                stop.set()
                http.timeout = httpx.Timeout(_MAX_RETRY_WAIT_S)
                with contextlib.suppress(httpx.HTTPError):
                    client.DeactivateNode(DeactivateNodeRequest(node_id=node.node_id))

    def _http(self) -> httpx.Client:
        """Honours HTTPS_PROXY, except on this machine. It follows no redirect, so it calls one host only."""
        local = Address.parse(self.address).is_loopback
        return httpx.Client(
            verify=client_context(self.authority_pem), timeout=_TIMEOUT_S, trust_env=not local
        )


class _FleetClient(FleetHttpClient):
    """Flower's calls over our HTTP client: its own would follow redirects."""

    def __init__(self, address: str, http: httpx.Client, signer: NodeAuthHttpInterceptor) -> None:
        self._base_url, self._client = f"https://{address}", http
        self._interceptors, self._retry_invoker = (signer,), None


@dataclass(frozen=True)
class Connection:
    address: str
    client: FleetHttpClient
    node: Node

    def answer_next(self, handle: Callable[[Envelope], Envelope]) -> None:
        """Wait some seconds for a task and, if one comes, send back what `handle` makes of it."""
        try:
            with _explained(self.address):
                if (received := self._receive()) is None:
                    return
            task, envelope = received
            self._send(Message(handle(envelope).content(), reply_to=task))
        except _WithdrawnError:
            log.warning("The coordinator no longer waits for that task. Going on with the next.")

    def _receive(self) -> tuple[Message, Envelope] | None:
        pulled = self.client.PullMessages(PullMessagesRequest(node=self.node))
        if not pulled.messages_list:
            return None
        task = message_from_proto(pulled.messages_list[0])

        def fetch(object_id: str) -> bytes:
            request = PullObjectRequest(node=self.node, run_id=task.metadata.run_id, object_id=object_id)
            if not (response := self.client.PullObject(request)).object_available:
                raise _WithdrawnError
            return response.object_content

        try:
            return task, join(pulled.message_object_trees[0], fetch, object_limit(_MAX_TASK_VALUES))
        except ValueError as error:
            raise FedctError(f"The coordinator sent {error}. Check that both run the same fedct.") from None

    def _send(self, reply: Message) -> None:
        (tree,), objects = split(reply)
        announcement = PushMessagesRequest(
            node=self.node,
            messages_list=[message_to_proto(remove_content_from_message(reply))],
            message_object_trees=[tree],
        )

        def upload() -> None:
            # Repeating this is safe: Flower keeps one reply to a task, and asks only for what it lacks.
            with _explained(self.address):
                wanted = self.client.PushMessages(announcement)
                for object_id in dict.fromkeys(wanted.objects_to_push):
                    part = PushObjectRequest(
                        node=self.node,
                        run_id=reply.metadata.run_id,
                        session_id=wanted.session_id,
                        object_id=object_id,
                        object_content=objects[object_id].deflate(),
                    )
                    if not self.client.PushObject(part).stored:
                        raise UnreachableError(f"The coordinator at {self.address} broke off the upload.")

        # A round's work is worth some patience with the network, but not with a restarted coordinator.
        give_up_s = time.monotonic() + _TIMEOUT_S
        persist(
            upload,
            lambda error: isinstance(error.__cause__, httpx.TransportError) and time.monotonic() < give_up_s,
        )


def persist(attempt: Callable[[], T], worth_retrying: Callable[[UnreachableError], bool] = bool) -> T:
    """Repeat an attempt until the coordinator answers, saying each new reason for the wait once."""
    wait_s, reason = 0.25, ""
    while True:
        started_s = time.monotonic()
        try:
            return attempt()
        except UnreachableError as error:
            if not worth_retrying(error):
                raise
            if time.monotonic() - started_s > 2 * _TIMEOUT_S:  # it had been going well
                wait_s, reason = 0.25, ""
            if reason != (reason := str(error)):
                log.warning("%s Trying again until it answers.", reason)
        time.sleep(wait_s)
        wait_s = min(1.5 * wait_s, _MAX_RETRY_WAIT_S)


def _beat(client: FleetHttpClient, node: Node, stop: threading.Event) -> None:
    beat = SendNodeHeartbeatRequest(node=node, heartbeat_interval=HEARTBEAT_MIN_INTERVAL)
    while not stop.wait(HEARTBEAT_MIN_INTERVAL / 2):
        # The main thread meets the same fault, and reports it. RuntimeError: it has closed the client.
        with contextlib.suppress(httpx.HTTPError, RuntimeError):
            client.SendNodeHeartbeat(beat)


@contextlib.contextmanager
def _explained(address: str, *, activating: bool = False) -> Iterator[None]:
    """Turn what went wrong on the wire into an error that says what to do."""
    try:
        yield
    except httpx.HTTPStatusError as error:
        status = error.response.status_code
        if status == 403:
            raise RefusedError(address, error.response.text) from None
        if status == 410:
            raise _WithdrawnError from None
        if status == 401 and activating:
            raise FedctError(
                f"The coordinator at {address} rejects this machine's clock, which may be at most 5 seconds "
                "ahead of its own or 5 minutes behind. Set both clocks by NTP."
            ) from None
        if status in (401, 409):
            raise UnreachableError(f"The coordinator at {address} has ended this connection.") from error
        raise UnreachableError(f"The coordinator at {address} answered with HTTP status {status}.") from error
    except httpx.RequestError as error:
        cause: BaseException | None = error
        while cause is not None and not isinstance(cause, ssl.SSLCertVerificationError):
            cause = cause.__cause__ or cause.__context__
        if cause is not None:
            raise InputError(
                f"The server at {address} is not the coordinator that issued this site's invitation "
                f"({cause.verify_message}). Check the address and this machine's clock, "
                "or ask for a new invitation."
            ) from None
        reason = str(error).rstrip(".") or type(error).__name__
        raise UnreachableError(f"Cannot reach the coordinator at {address} ({reason}).") from error
