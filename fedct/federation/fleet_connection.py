"""A site's side of the wire. It only ever calls out, and it never asks for an app bundle."""

import base64
import contextlib
import logging
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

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
from torch import Tensor

from fedct.errors import FedctError, InputError
from fedct.federation.address import Address
from fedct.federation.certificates import Key, client_context, public_pem, sign
from fedct.federation.connection_faults import (
    CertificateDatesError,
    UnreachableError,
    WithdrawnError,
    explained,
    require_agreeing_clocks,
)
from fedct.federation.envelope import Envelope, join, object_limit, split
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
    Comparison,
    Enquiry,
    Enrolment,
    Greeting,
    Offer,
    Report,
    Welcome,
)
from fedct.federation.weights import raw_bytes

log = logging.getLogger(__name__)
Request = Greeting | Enrolment | Report | Comparison | Enquiry | Offer

_TIMEOUT = httpx.Timeout(30, connect=10)  # of silence, so a slow link is no fault
_UPLOAD_PATIENCE_S = 60
_MAX_RETRY_WAIT_S = 2
_MAX_TASK_VALUES = 2**30  # 4 GiB
_PATHS = {
    Greeting: GREET_PATH,
    Enrolment: ENROL_PATH,
    Report: REPORT_PATH,
    Comparison: COMPARISON_PATH,
    Enquiry: ENQUIRY_PATH,
    Offer: OFFER_PATH,
}


@dataclass(frozen=True)
class Endpoint:
    """The coordinator, as one site calls it."""

    address: str
    authority_pem: str
    key: Key
    on_leaving: Callable[[Request, Tensor | None], object] = lambda *_: None
    """Runs once the line is open, just before a request is sent."""

    def greet(self, greeting: Greeting) -> Welcome:
        """Prove the route, the certificate, the version, the key or invitation, and the clock."""
        sent_s = time.time()
        try:
            response = self.post(greeting)
        except CertificateDatesError:
            # A wrong clock looks the same, so ask the time. All else about the certificate is still checked.
            with explained(self.address), self._http(check_dates=False) as client:
                require_agreeing_clocks(self.address, client.get(f"https://{self.address}/"), sent_s)
            raise
        require_agreeing_clocks(self.address, response, sent_s)
        return Welcome.decode(response.content, "The coordinator's answer")

    def post(self, record: Request, values: Tensor | None = None) -> httpx.Response:
        """Send a record, and on the next line any flat weights, signed with the site's key."""
        path, body = _PATHS[type(record)], record.encode()
        if values is not None:
            body += b"\n" + raw_bytes(values)
        headers = {
            KEY_HEADER: base64.b64encode(public_pem(self.key).encode()).decode(),
            SIGNATURE_HEADER: sign(self.key, path.encode() + body),
            "content-length": str(len(body)),
        }

        def content() -> Iterator[bytes]:
            self.on_leaving(record, values)
            yield body

        with explained(self.address), self._http() as client:
            response = client.post(f"https://{self.address}{path}", content=content(), headers=headers)
            return response.raise_for_status()

    @contextlib.contextmanager
    def connect(self) -> Iterator[Connection]:
        """Count as online for the length of the block."""
        signer = NodeAuthHttpInterceptor(self.key, self.key.public_key())
        with self._http() as http:
            client = _FleetClient(self.address, http, signer)
            hello = ActivateNodeRequest(
                public_key=public_pem(self.key).encode(), heartbeat_interval=HEARTBEAT_MIN_INTERVAL
            )
            with explained(self.address):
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

    def _http(self, *, check_dates: bool = True) -> httpx.Client:
        """Honours HTTPS_PROXY, except on this machine. It follows no redirect, so it calls one host only."""
        trust = client_context(self.authority_pem, check_dates=check_dates)
        local, headers = Address.parse(self.address).is_loopback, {PROTOCOL_HEADER: str(PROTOCOL)}
        try:
            return httpx.Client(verify=trust, timeout=_TIMEOUT, trust_env=not local, headers=headers)
        except ValueError, ImportError, httpx.InvalidURL:  # their text may quote a password
            raise InputError(
                "A proxy variable, such as HTTPS_PROXY or ALL_PROXY, names no HTTP proxy. "
                "Give it as http://HOST:PORT, or unset it."
            ) from None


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
            with explained(self.address):
                if (received := self._receive()) is None:
                    return
            task, envelope = received
            self._send(Message(handle(envelope).content(), reply_to=task))
        except WithdrawnError:
            log.warning("The coordinator no longer waits for that task. Going on with the next.")

    def _receive(self) -> tuple[Message, Envelope] | None:
        pulled = self.client.PullMessages(PullMessagesRequest(node=self.node))
        if not pulled.messages_list:
            return None
        task = message_from_proto(pulled.messages_list[0])

        def fetch(object_id: str) -> bytes:
            request = PullObjectRequest(node=self.node, run_id=task.metadata.run_id, object_id=object_id)
            if not (response := self.client.PullObject(request)).object_available:
                raise WithdrawnError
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
            with explained(self.address):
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

        # Going on where the upload stopped saves the parts that have arrived. Failing that, the site connects
        # again, is asked again, and answers with its stored update.
        give_up_s = time.monotonic() + _UPLOAD_PATIENCE_S
        persist(
            upload,
            lambda error: isinstance(error.__cause__, httpx.TransportError) and time.monotonic() < give_up_s,
        )


def persist[T](attempt: Callable[[], T], worth_retrying: Callable[[UnreachableError], bool] = bool) -> T:
    """Repeat an attempt until the coordinator answers, saying each new reason for the wait once."""
    wait_s, reason = 0.25, ""
    while True:
        started_s = time.monotonic()
        try:
            return attempt()
        except UnreachableError as error:
            if not worth_retrying(error):
                raise
            if time.monotonic() - started_s > 2 * _UPLOAD_PATIENCE_S:  # it had been going well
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
