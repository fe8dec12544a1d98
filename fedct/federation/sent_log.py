"""The site's log of every message that left it. A line is on disk before its message is sent."""

import hashlib
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from pydantic import AwareDatetime
from torch import Tensor

from fedct.federation.envelope import Envelope
from fedct.federation.messages import Reply
from fedct.federation.records import Record, Version
from fedct.federation.weights import raw_bytes
from fedct.storage.atomic_write import when_space_allows
from fedct.storage.home import private_folder


class Departure(Record):
    version: Version = 2
    time: AwareDatetime
    kind: str
    fields: dict[str, Any]
    weights: int
    weights_sha256: str | None
    size_bytes: int
    sha256: str | None = None  # of the message's JSON, followed by its weights; version 1 had none

    @property
    def is_private(self) -> bool:
        """Whether its weights were trained with differential privacy."""
        return "privacy" in self.fields.get("update", self.fields)


@dataclass(frozen=True)
class SentLog:
    path: Path

    def read(self) -> list[Departure]:
        return Departure.read_journal(self.path)

    def request(self, record: Record, values: Tensor | None = None) -> None:
        """Note a message that answers no task."""
        self._add(type(record).__name__.lower(), record, values)

    def reply(self, reply: Reply, values: Tensor | None = None) -> Envelope:
        """Note the answer to a task, and return it ready to send."""
        self._add("error" if reply.failure else "update" if reply.update else "receipt", reply, values)
        return Envelope(reply.encode(), values)

    def _add(self, kind: str, record: Record, values: Tensor | None) -> None:
        fields, content = record.model_dump(mode="json", exclude_none=True), record.encode()
        if "token" in fields:
            fields["token"] = "(secret)"
        weights, digest = b"" if values is None else raw_bytes(values), hashlib.sha256(content)
        digest.update(weights)
        departure = Departure(
            time=datetime.now(UTC),
            kind=kind,
            fields=fields,
            weights=0 if values is None else len(values),
            weights_sha256=None if values is None else hashlib.sha256(weights).hexdigest(),
            size_bytes=len(content) + len(weights),
            sha256=digest.hexdigest(),
        )
        private_folder(self.path.parent)
        when_space_allows(lambda: departure.append_to(self.path), self.path)
