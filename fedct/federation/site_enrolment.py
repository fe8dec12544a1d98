"""How a site comes to be known to its coordinator."""

import logging
import ssl
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from fedct.errors import InputError
from fedct.federation.address import Address
from fedct.federation.certificates import client_context, is_renewal, load_key, new_key, private_pem
from fedct.federation.fleet_connection import Endpoint, persist
from fedct.federation.messages import Enrolment, Greeting, Welcome
from fedct.federation.roster import Invitation
from fedct.federation.site_state import Membership, SiteSettings, SiteState
from fedct.presence import is_present
from fedct.storage.atomic_write import write_file

log = logging.getLogger(__name__)

_LARGEST_INVITATION_BYTES = 64 * 1024


@dataclass(frozen=True)
class Applicant:
    """A site with an invitation that it has not spent."""

    state: SiteState
    invitation: Invitation
    endpoint: Endpoint

    @classmethod
    def of(cls, state: SiteState, settings: SiteSettings, invitation: Invitation) -> Applicant:
        pending = state.pending_key
        key = load_key(pending.read_bytes(), pending) if is_present(pending) else new_key()
        address = settings.address or invitation.address
        return cls(state, invitation, Endpoint(address, invitation.authority, key, state.sent.request))

    def greet(self) -> Welcome:
        return self.endpoint.greet(Greeting(site=self.invitation.site, token=self.invitation.token))

    def enrol(self) -> None:
        state, invitation, key_pem = self.state, self.invitation, private_pem(self.endpoint.key)
        write_file(state.pending_key, key_pem, replace=True)
        persist(lambda: self.endpoint.post(Enrolment(token=invitation.token, site=invitation.site)))
        state.completion.unlink(missing_ok=True)
        Membership(
            address=invitation.address,
            authority=invitation.authority,
            private_key=key_pem.decode(),
            invitation_sha256=invitation.digest,
        ).write(state.membership)
        state.pending_key.unlink()
        log.info("%s has enrolled. The invitation is spent, and can be deleted.", invitation.site)


def announce(state: SiteState, settings: SiteSettings) -> Welcome:
    """Say which methods this site takes part in, and take over the authority's certificate if it was renewed."""
    welcome = state.endpoint(settings).greet(
        Greeting(
            site=state.folder.name,
            methods=settings.methods,
            private=settings.privacy is not None,
            evaluate_only=settings.evaluate_only,
        )
    )
    membership = Membership.read(state.membership)
    if is_renewal(welcome.authority, membership.authority):
        membership.model_copy(update={"authority": welcome.authority}).write(state.membership)
    return welcome


def unused_invitation(state: SiteState, path: Path | None) -> Invitation | None:
    """None if the site goes on with the key that it has: the same command can always be run again."""
    site, enrolled = state.folder.name, is_present(state.membership)
    if path is None:
        if enrolled:
            return None
        raise InputError(
            f"{site} has not joined a study yet. Ask the coordinator to run 'fedct server invite {site} -o "
            f"{site}.invite', and name that file with --invite."
        )
    if not path.is_file():
        if enrolled:
            log.warning("There is no invitation file %s. %s goes on with the key that it has.", path, site)
            return None
        raise InputError(f"There is no invitation file {path}. Check the path.")
    with path.open("rb") as file:
        invitation = Invitation.decode(file.read(_LARGEST_INVITATION_BYTES), path)
    if enrolled and Membership.read(state.membership).invitation_sha256 == invitation.digest:
        return None
    try:
        Address.parse(invitation.address)
        client_context(invitation.authority)
    except InputError, ssl.SSLError, ValueError, TypeError:
        raise InputError(f"The invitation {path} is damaged. Ask the coordinator for a new one.") from None
    if invitation.site != site:
        raise InputError(
            f"{path} invites {invitation.site!r}, not {site!r}. Use that name with --site, "
            "or this site's own invitation."
        )
    if invitation.expires <= (now := datetime.now(UTC)):
        raise InputError(
            f"{path} expired on {invitation.expires:%Y-%m-%d}, and this machine's clock says {now:%Y-%m-%d}. "
            "If that is right, ask the coordinator for a new one."
        )
    return invitation
