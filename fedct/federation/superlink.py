"""Flower's SuperLink, in memory and inside the coordinator's own process.

Only its Fleet API is mounted. The Control and Runtime APIs, which run code for whoever calls them, exist
nowhere, not even on loopback. The coordinator hands its messages straight to the link's state.
"""

import asyncio
import contextlib
import functools
import logging
import threading
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, cast

from fastapi import Depends, FastAPI, HTTPException, Request
from flwr.app import MessageType, Metadata
from flwr.app.message import make_message, remove_content_from_message
from flwr.common.constant import NOOP_ACCOUNT_NAME, NOOP_FLWR_AID, SUPERLINK_NODE_ID
from flwr.proto.fleet_pb2 import ActivateNodeRequest, PullMessagesRequest, PushMessagesRequest
from flwr.proto.message_pb2 import ObjectTree, PullObjectRequest, PushObjectRequest
from flwr.server.superlink.linkstate import InMemoryLinkState, LinkStateFactory
from flwr.supercore.constant import (
    FLEET_HTTP_PUBLIC_KEY_HEADER,
    FLWR_IN_MEMORY_DB_NAME,
    NOOP_FEDERATION_ID,
    TaskType,
)
from flwr.supercore.error import FlowerError, http_error_translator
from flwr.supercore.object_store import ObjectStoreFactory
from flwr.supercore.protobuf.translation import ProtobufTranslationMiddleware
from flwr.superlink.federation import NoOpFederationManager
from flwr.superlink.routers.fleet.node_auth import NodeAuthMiddleware, authenticate_node
from flwr.superlink.routers.fleet.router import router as fleet_router
from flwr.superlink.servicer.fleet.fleet_handlers import pull_object, push_object
from google.protobuf.message import DecodeError  # type: ignore[import-untyped]
from starlette.middleware import Middleware
from starlette.middleware.base import BaseHTTPMiddleware

from fedct.federation.envelope import Envelope, join, object_ids, object_limit, split
from fedct.federation.spooling_store import SpoolingStore

FLEET_KEY_HEADER = FLEET_HTTP_PUBLIC_KEY_HEADER

TRANSFERS: dict[str, tuple[Any, Callable[..., Any]]] = {
    "/v1/fleet/pull-object": (PullObjectRequest, pull_object),
    "/v1/fleet/push-object": (PushObjectRequest, push_object),
}

_POLL_HOLD_S = 10
_MESSAGE_LIFE_S = 365 * 86400  # the coordinator withdraws tasks itself, by its own deadline


@dataclass(frozen=True)
class Session:
    """One connection of a site. A site that connects again has forgotten its tasks, so it gets a new one."""

    site: str
    key: str = field(repr=False)
    node_id: int
    number: int


@dataclass
class Ticket:
    """A task that awaits its reply."""

    session: Session
    message_id: str
    max_objects: int
    reply: ObjectTree | None = None  # the parts that the site has announced


class SuperLink:
    """The coordinator's thread sends tasks and collects replies; the gateway's thread serves `app`."""

    def __init__(self, spool: Path) -> None:
        logging.getLogger("flwr").disabled = True  # it logs every request, with text that callers chose
        stores = ObjectStoreFactory()
        self._store = stores.store_instance = SpoolingStore(spool)
        factory = LinkStateFactory(FLWR_IN_MEMORY_DB_NAME, NoOpFederationManager(), stores)
        self._state = cast(InMemoryLinkState, factory.state())
        self._run_id = self._start_run()
        self._sessions: dict[int, Session] = {}
        self._tickets: dict[str, Ticket] = {}
        self._doorbells: dict[int, Callable[[], object]] = {}
        self.changed = threading.Event()
        """Set when a site may have come, gone or replied."""

        self.app = FastAPI(
            openapi_url=None,
            middleware=[
                Middleware(BaseHTTPMiddleware, dispatch=http_error_translator),
                Middleware(ProtobufTranslationMiddleware),
                Middleware(NodeAuthMiddleware),
            ],
        )
        self.app.state.linkstate_factory = factory
        self.app.state.enable_supernode_auth = True
        self.app.include_router(fleet_router, dependencies=[Depends(self._before_call)])

    def admit(self, site: str, key: str) -> None:
        """Make a key from the roster known to Flower, which checks the signature of each call."""
        if self._state.get_node_id_by_public_key(key.encode()) is None:
            self._state.create_node(NOOP_FLWR_AID, NOOP_ACCOUNT_NAME, key.encode(), 0, name=site)

    def transfer(self, request: Request, body: bytes) -> bytes:
        """Answer one of `TRANSFERS` as `app` would. Its middleware would leave each part to the garbage collector."""
        kind, handle = TRANSFERS[request.scope["path"]]
        try:
            call = kind.FromString(body)
            authenticate_node(
                Request({**request.scope, "app": self.app, "state": {"protobuf_request": call}})
            )
            return handle(call, self._state).SerializeToString()
        except DecodeError, FlowerError:
            raise HTTPException(400) from None

    def sessions(self) -> list[Session]:
        """The sites whose heartbeat is alive."""
        with self._state.lock:
            return [
                self._sessions[node] for node in self._state.get_nodes(self._run_id) if node in self._sessions
            ]

    def send(self, sessions: Iterable[Session], task: Envelope) -> list[Ticket]:
        """Give each site the task. The link holds its weights once, however many sites there are."""
        content = task.content()
        messages = {session: make_message(self._metadata(session), content) for session in sessions}
        trees, objects = split(*messages.values())
        limit = object_limit(0 if task.values is None else len(task.values))
        tickets = []
        for (session, message), tree in zip(messages.items(), trees, strict=True):
            for object_id in self._store.preregister(self._run_id, tree):
                self._store.hold(object_id, objects[object_id].deflate())
            tickets.append(ticket := Ticket(session, tree.object_id, limit))
            self._tickets[ticket.message_id] = ticket
            with self._state.lock:
                if self._sessions[session.node_id] == session:
                    self._state.store_messages([remove_content_from_message(message)])
            self._ring(session.node_id)
        return tickets

    def reply(self, ticket: Ticket) -> Envelope | None:
        """The reply, once all of it has arrived. Never waits. A malformed reply raises ValueError."""
        if (tree := ticket.reply) is None or not self._store.has_all(object_ids(tree)):
            return None
        return join(tree, lambda object_id: self._store.get(object_id) or b"", ticket.max_objects)

    def close(self, ticket: Ticket) -> None:
        """Free a task and its reply. A reply that comes later is turned away."""
        del self._tickets[ticket.message_id]
        self._forget(ticket.message_id)
        if ticket.reply:
            self._forget(ticket.reply.object_id)
        for object_id in [ticket.message_id, *(object_ids(ticket.reply) if ticket.reply else ())]:
            self._store.delete(object_id)  # spares whatever another message still uses
        if not self._tickets:
            self._state.delete_sessions_in_run(self._run_id)  # uploads that were never finished

    def release_polls(self) -> None:
        for node_id in list(self._doorbells):
            self._ring(node_id)

    async def _before_call(self, request: Request) -> None:
        """Runs after Flower has authenticated the caller, and before its handler."""
        call = request.state.protobuf_request
        if isinstance(call, ActivateNodeRequest):
            self._open_session(call.public_key)
        elif isinstance(call, PullMessagesRequest):
            await self._hold_poll(call.node.node_id)
        elif isinstance(call, PushMessagesRequest):
            self._accept_reply(call)

    def _open_session(self, key: bytes) -> None:
        with self._state.lock:
            if (node_id := self._state.get_node_id_by_public_key(key)) is None:
                raise HTTPException(401)
            # Flower would refuse a restarted site until its old heartbeat ran out.
            self._state.deactivate_node(node_id)
            number = self._sessions[node_id].number + 1 if node_id in self._sessions else 1
            self._sessions[node_id] = Session(self._state.nodes[node_id].name, key.decode(), node_id, number)
            old_tasks = self._state.get_messages(dst_node_id=node_id)
            self._state.cancel_messages(message_ids=[task.metadata.message_id for task in old_tasks])
        self._ring(node_id)

    async def _hold_poll(self, node_id: int) -> None:
        """Answer when there is a task, so that an idle site costs nothing and yet starts at once."""
        session, bell = self._sessions.get(node_id), asyncio.Event()
        self._ring(node_id)
        self._doorbells[node_id] = functools.partial(
            asyncio.get_running_loop().call_soon_threadsafe, bell.set
        )
        if not self._state.get_messages(dst_node_id=node_id):
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(bell.wait(), _POLL_HOLD_S)
        if session is None or self._sessions[node_id] != session:
            raise HTTPException(409)  # a dead process's poll must not take its successor's task

    def _accept_reply(self, call: PushMessagesRequest) -> None:
        """Flower would let a site answer for another, and would pass on a message from one to another."""
        if len(call.messages_list) != 1 or len(call.message_object_trees) != 1:
            raise HTTPException(400)
        metadata, tree = call.messages_list[0].metadata, call.message_object_trees[0]
        if (ticket := self._tickets.get(metadata.reply_to_message_id)) is None:
            raise HTTPException(410)
        if not call.node.node_id == metadata.src_node_id == ticket.session.node_id:
            raise HTTPException(403)
        if (metadata.dst_node_id, metadata.run_id) != (SUPERLINK_NODE_ID, self._run_id):
            raise HTTPException(403)
        if tree.object_id != metadata.message_id or ticket.reply not in (None, tree):
            raise HTTPException(400)
        if len(object_ids(tree)) > ticket.max_objects:
            raise HTTPException(413)
        if ticket.reply and self._store.get(tree.object_id) is None:
            self._forget(tree.object_id)  # its upload expired, and Flower would take it for complete
        ticket.reply = tree
        self._state.acknowledge_messages([ticket.message_id])  # until then, every poll gets the task

    def _forget(self, message_id: str) -> None:
        """Flower would keep a record of every message for as long as it runs."""
        with self._state.lock_message_store:
            self._state.cancel_messages(message_ids=[message_id])
            self._state.message_store.pop(message_id, None)

    def _ring(self, node_id: int) -> None:
        if ring := self._doorbells.pop(node_id, None):
            ring()

    def _metadata(self, session: Session) -> Metadata:
        return Metadata(
            run_id=self._run_id,
            message_id="",
            src_node_id=SUPERLINK_NODE_ID,
            dst_node_id=session.node_id,
            reply_to_message_id="",
            group_id="",
            created_at=time.time(),
            ttl=_MESSAGE_LIFE_S,
            message_type=MessageType.TRAIN,
        )

    def _start_run(self) -> int:
        """Messages belong to a run. Ours has no app bundle, so there is no code for a site to fetch."""
        state = self._state
        run_id = state.create_run(None, None, None, {}, NOOP_FEDERATION_ID, None, None, TaskType.SERVER_APP)
        task_id = cast(int, state.get_run(run_ids=[run_id])[0].primary_task_id)
        state.claim_task(task_id)
        state.activate_task(task_id)
        state.task_token_store.clear()  # without a token to expire, the run lasts as long as this process
        return run_id
