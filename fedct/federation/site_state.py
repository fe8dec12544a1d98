"""What a site keeps about its part in a study: its settings, its key, and what it has sent."""

import hashlib
import logging
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from pydantic import AwareDatetime

from fedct.config import parse_settings, read_settings
from fedct.core.limits import require_within
from fedct.errors import InputError
from fedct.federation.address import Address
from fedct.federation.certificates import load_key
from fedct.federation.envelope import Envelope
from fedct.federation.fleet_connection import Endpoint
from fedct.federation.records import Record
from fedct.storage.home import SiteFolder
from fedct.workflows.site_data import DataSettings

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class SiteSettings(DataSettings):
    """docs/federation.md explains each. The coordinator can change none of them."""

    data: Path | None = None
    min_patients: int = 3
    device: str = "auto"
    address: str | None = None  # in place of the invitation's

    def __post_init__(self) -> None:
        super().__post_init__()
        require_within(1, 1e6, min_patients=self.min_patients)
        if self.address is not None:
            Address.parse(self.address)

    def may_share(self, patients: int, what: str) -> bool:
        """Whether scores over this many patients may leave. If not, says so."""
        if patients < self.min_patients:
            advice = (
                f"To share them, add --min-patients {patients}." if patients else "Add patients to its data."
            )
            log.warning(
                "%s stay at this site: they cover %d held-out patient(s), and its minimum is %d. %s",
                what,
                patients,
                self.min_patients,
                advice,
            )
        return patients >= self.min_patients


class Membership(Record):
    """One file, so that a key is never stored without the coordinator that accepts it."""

    address: str
    authority: str
    private_key: str
    invitation_sha256: str


class Preferences(Record):
    given: dict[str, Any]


class Completion(Record):
    """There while the site holds every final model of the last study that it heard from."""

    study: str


class Departure(Record):
    """A line of the log of what has left. It is written before an update, a receipt or a report is sent."""

    time: AwareDatetime
    kind: str
    fields: dict[str, Any]
    weights: int
    weights_sha256: str | None
    size_bytes: int


@dataclass(frozen=True)
class SiteState:
    folder: SiteFolder

    @property
    def membership(self) -> Path:
        return self.folder.path / "membership.json"

    @property
    def preferences(self) -> Path:
        return self.folder.path / "settings.json"

    @property
    def completion(self) -> Path:
        return self.folder.path / "complete.json"

    @property
    def sent(self) -> Path:
        return self.folder.path / "sent.jsonl"

    @property
    def outbox(self) -> Path:
        return self.folder.path / "outbox"

    def settings(
        self, config: Path | None = None, options: Mapping[str, Any] | None = None, *, invited: bool = False
    ) -> tuple[SiteSettings, Preferences]:
        """Options over the file or, without a file, over what is remembered; and what to remember next."""
        given = Preferences.read(self.preferences).given if self.preferences.exists() else {}
        if config:  # a line that is deleted from the file, such as a low min_patients, must cease to apply
            given = {"data": given["data"]} if "data" in given else {}
        if invited:
            given.pop("address", None)  # it stood in for the last invitation's
        layers = [(read_settings(config), config.parent)] if config else []
        for values, base in [*layers, (options or {}, Path())]:
            given |= values
            if (data := values.get("data")) is not None:
                if not data or not isinstance(
                    data, str | Path
                ):  # an empty path would mean every scan in `base`
                    raise InputError(
                        f"data is {data!r}, but must be a folder's path. Put the path in quotes."
                    )
                given["data"] = str((base / Path(data).expanduser()).absolute())
        if "epsilon" in given:
            raise InputError(
                "This version of fedct cannot train with differential privacy, so it refuses epsilon. "
                "Nothing was sent. Leave epsilon out only if this site may train without that guarantee."
            )
        settings = parse_settings(SiteSettings, given, str(config or "The site's settings"))
        return settings, Preferences(given=given)

    def endpoint(self, settings: SiteSettings) -> Endpoint:
        membership = Membership.read(self.membership)
        key = load_key(membership.private_key.encode(), self.membership)
        return Endpoint(settings.address or membership.address, membership.authority, key)

    def log_departure(self, kind: str, fields: Mapping[str, Any], message: Envelope) -> None:
        values = message.values
        Departure(
            time=datetime.now(UTC),
            kind=kind,
            fields=dict(fields),
            weights=0 if values is None else values.size,
            weights_sha256=None if values is None else hashlib.sha256(values.data).hexdigest(),
            size_bytes=len(message.record) + (0 if values is None else values.nbytes),
        ).append_to(self.sent)
