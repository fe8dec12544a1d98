"""Which sites may take part: invitations, enrolment and revocation."""

import hashlib
import logging
import secrets
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Literal

from pydantic import AwareDatetime, ConfigDict, Field

from fedct.errors import InputError
from fedct.federation.address import DEFAULT_ADDRESS, Address
from fedct.federation.certificates import Authority
from fedct.federation.messages import Hex, Refusal
from fedct.federation.records import Fields, Record, is_locked, locked
from fedct.federation.server_folder import ServerFolder
from fedct.presence import is_present
from fedct.storage.atomic_write import require_unused, write_file
from fedct.storage.home import checked_site_name, private_folder

log = logging.getLogger(__name__)

_MAX_INVITATION_DAYS = 365


class Invitation(Record):
    """The file that a site receives. Whoever uses it first becomes that site."""

    site: str
    address: str
    authority: str  # the only certificate that the site will trust
    token: Hex
    expires: AwareDatetime

    @property
    def digest(self) -> str:
        return _digest(self.token)


class Member(Fields):
    """A site on the roster. One that is invited again keeps its key until it enrols a new one."""

    key: str | None = None
    token_sha256: str | None = None
    expires: AwareDatetime | None = None  # None once the invitation is used
    address: str | None = None  # as its invitation gave it

    @property
    def state(self) -> Literal["enrolled", "invited", "expired", "revoked"]:
        if self.key:
            return "enrolled"
        if self.expires is None:
            return "revoked"
        return "invited" if self.expires > datetime.now(UTC) else "expired"


class Roster(Record):
    model_config = ConfigDict(frozen=False)

    address: str | None = None  # the server's, as last given
    sites: dict[str, Member] = Field(default_factory=dict)


class RosterFile:
    """The roster on disk, which a running server shares with `invite` and `revoke`."""

    def __init__(self, folder: ServerFolder) -> None:
        self._path = folder.roster
        self._cache: tuple[object, Roster, dict[str, str]] = (None, Roster(), {})

    def read(self) -> Roster:
        """Parses the file only after a change, so every request can afford to ask."""
        if is_present(self._path):
            stat = self._path.stat()
            stamp = (stat.st_ino, stat.st_mtime_ns, stat.st_size)
            if stamp != self._cache[0]:
                roster = Roster.read(self._path)
                names = {member.key: name for name, member in roster.sites.items() if member.key}
                self._cache = (stamp, roster, names)
        return self._cache[1]

    @contextmanager
    def edit(self) -> Iterator[Roster]:
        private_folder(self._path.parent)
        with locked(self._path):
            roster = Roster.read(self._path) if is_present(self._path) else Roster()
            yield roster
            roster.write(self._path)

    def names(self, *states: str) -> set[str]:
        return {name for name, member in self.read().sites.items() if member.state in states}

    def site_with(self, key: str) -> str | None:
        self.read()
        return self._cache[2].get(key)

    def hosts(self) -> frozenset[str]:
        """The names under which a site may call the server."""
        roster = self.read()
        addresses = filter(None, [roster.address, *(member.address for member in roster.sites.values())])
        return frozenset({"localhost", "127.0.0.1", *(_public(text).host for text in addresses)})

    def check_invitation(self, name: str, token: str, key: str) -> None:
        """Refuse it unless this key may spend it, or has. It works only for the site that it was made out to."""
        member = self.read().sites.get(name)
        if member is None or member.token_sha256 != _digest(token):
            raise Refusal("unknown_invitation")
        if member.expires is None:
            if member.key != key:  # the same key asks again if the first answer was lost on its way
                raise Refusal("unknown_invitation")
        elif member.expires <= datetime.now(UTC):
            raise Refusal("expired_invitation")
        elif self.site_with(key) not in (None, name):
            raise Refusal("key_in_use")

    def enrol(self, name: str, token: str, key: str) -> None:
        """Spend an invitation on a key."""
        with self.edit() as roster:
            self.check_invitation(name, token, key)
            roster.sites[name] = roster.sites[name].model_copy(update={"key": key, "expires": None})
        log.info("%s has enrolled.", name)


def invite_site(
    site: str, output: Path, *, address: str | None = None, days: float = 7, home: Path | None = None
) -> Invitation:
    """Write a one-time invitation, which replaces any earlier one to that site.

    It names `address`, or else the server's. A server that has never been given an address adopts this one.
    """
    checked_site_name(site)
    require_unused(output)
    if not 0 < days <= _MAX_INVITATION_DAYS:
        raise InputError(f"An invitation cannot last {days:g} days. Choose up to {_MAX_INVITATION_DAYS}.")
    target = None if address is None else _public(address)
    folder = ServerFolder.under(home)
    with RosterFile(folder).edit() as roster:
        if twin := next(
            (name for name in roster.sites if name != site and name.lower() == site.lower()), None
        ):
            raise InputError(f"The roster already has {twin!r}. Spell it so, or choose another name.")
        roster.address = roster.address or address
        server = _public(roster.address or DEFAULT_ADDRESS)
        target = target or server
        invitation = Invitation(
            site=site,
            address=str(target),
            authority=Authority(folder.path).certificate_pem,
            token=secrets.token_hex(32),
            expires=datetime.now(UTC) + timedelta(days=days),
        )
        roster.sites[site] = Member(
            key=roster.sites.get(site, Member()).key,
            token_sha256=invitation.digest,
            expires=invitation.expires,
            address=invitation.address,
        )
        write_file(output, invitation.encode() + b"\n")
    if target.is_loopback and address is None:
        log.info("This invitation works on this machine only. For another machine, add --address HOST:PORT.")
    elif server.is_loopback and not target.is_loopback:
        verb = "Restart" if is_locked(folder.path) else "Start"
        log.warning("The server's own address is %s. %s it with --address %s.", server, verb, target)
    return invitation


def revoke_site(site: str, *, home: Path | None = None) -> None:
    """Withdraw a site's key and invitation. A running server refuses its very next request."""
    file = RosterFile(folder := ServerFolder.under(home))
    if site not in (sites := file.read().sites):
        raise InputError(f"The roster has no site {site!r}. It has: {', '.join(sites) or 'none'}.")
    with file.edit() as roster:
        roster.sites[site] = Member()
    folder.delete_own_models(site)  # it could no longer withdraw them


def _public(address: str) -> Address:
    """A server on "every interface" is called by the machine's name."""
    parsed = Address.parse(address)
    if parsed.ip is not None and parsed.ip.is_unspecified:
        return Address(socket.gethostname().lower(), parsed.port)
    return parsed


def _digest(token: str) -> str:
    return hashlib.sha256(token.encode()).hexdigest()
