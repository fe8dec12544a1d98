"""Take part in a study as a site."""

import logging
import shutil
import ssl
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Any

from fedct.core.hardware import choose_device
from fedct.errors import FedctError, InputError
from fedct.federation.address import Address
from fedct.federation.certificates import client_context, new_key, private_pem, public_pem
from fedct.federation.envelope import Envelope
from fedct.federation.fleet_connection import Endpoint, UnreachableError, persist
from fedct.federation.messages import Enrolment
from fedct.federation.records import is_locked, locked
from fedct.federation.report import send_kept_reports
from fedct.federation.roster import Invitation
from fedct.federation.site_state import Membership, SiteSettings, SiteState
from fedct.federation.site_worker import SiteWorker
from fedct.progress import Progress, silent
from fedct.storage.atomic_write import require_unused, write_file
from fedct.storage.home import SiteFolder, private_folder
from fedct.workflows.site_data import load_site_data

log = logging.getLogger(__name__)

_LARGEST_INVITATION_BYTES = 64 * 1024


def join_study(
    site: str,
    invite: Path | None = None,
    config: Path | None = None,
    options: Mapping[str, Any] | None = None,
    *,
    home: Path | None = None,
    progress: Progress = silent,
) -> list[Path]:
    """Train in the study until this site holds its final models, and return the site's model files.

    `options` are site settings, laid over those of the `config` file; the first call needs `invite` and
    `data`. The invitation is spent, and files are written, only once the settings and data prove usable.
    """
    state = SiteState(SiteFolder.named(site, home))
    invitation = _unused_invitation(state, invite)
    settings, preferences = state.settings(config, options, invited=invitation is not None)
    if settings.data is None:
        raise InputError(f"{site} has no data yet. Name its folder of CT images with --data.")
    busy = f"{site} has already joined from another process on this machine. Stop that one first."
    if is_locked(state.folder.path):
        raise FedctError(busy)
    device = choose_device(settings.device)
    with tempfile.TemporaryDirectory() as drafts:
        split = Path(drafts) / state.folder.split.name
        if state.folder.split.exists():
            shutil.copyfile(state.folder.split, split)
        data = load_site_data(settings.data, settings, split_file=split, device=device, progress=progress)
        new_split = split.read_bytes()
    if invitation:
        _enrol(state, invitation, settings)
    with locked(state.folder.path, busy=busy):
        write_file(state.folder.split, new_split, replace=True)
        preferences.write(state.preferences)
        load = partial(
            load_site_data,
            settings.data,
            settings,
            split_file=state.folder.split,
            device=device,
            progress=progress,
        )
        worker = SiteWorker(state, settings, data, load, device, progress)
        del data  # the worker lets it go when another method needs other data
        _work(state, settings, worker)
    return state.folder.models()


def _work(state: SiteState, settings: SiteSettings, worker: SiteWorker) -> None:
    endpoint = state.endpoint(settings)

    def take_part() -> None:
        with endpoint.connect() as connection:
            log.info("%s is connected to %s, and waits for its tasks.", state.folder.name, endpoint.address)
            send_kept_reports(state, settings)
            worker.reconnected()
            while not (worker.done or worker.error):
                connection.answer_next(worker.handle)

    with suppress(UnreachableError):
        persist(take_part, lambda _: not (worker.error or state.completion.exists()))
    if worker.error:
        raise worker.error
    if not worker.done:
        log.info("Cannot reach %s, but this site holds the final models of its study.", endpoint.address)


def _unused_invitation(state: SiteState, path: Path | None) -> Invitation | None:
    """None if the site goes on with the key that it has: the same command can always be run again."""
    site, enrolled = state.folder.name, state.membership.exists()
    if path is None:
        if enrolled:
            return None
        raise InputError(
            f"{site} has not joined a study yet. Ask the coordinator to run 'fedct server invite {site} -o "
            f"{site}.invite', and name that file with --invite."
        )
    if not path.is_file():
        raise InputError(f"There is no invitation file {path}. Check the path.")
    with path.open("rb") as file:
        invitation = Invitation.decode(file.read(_LARGEST_INVITATION_BYTES), path)
    if enrolled and Membership.read(state.membership).invitation_sha256 == invitation.digest:
        return None
    try:
        Address.parse(invitation.address)
        client_context(invitation.authority)
    except (InputError, ssl.SSLError, ValueError, TypeError):
        raise InputError(f"The invitation {path} is damaged. Ask the coordinator for a new one.") from None
    if invitation.site != site:
        raise InputError(
            f"{path} invites {invitation.site!r}, not {site!r}. Use that name with --site, "
            "or this site's own invitation."
        )
    if invitation.expires <= datetime.now(UTC):
        raise InputError(
            f"{path} expired on {invitation.expires:%Y-%m-%d}. Ask the coordinator for a new one."
        )
    if not enrolled:
        require_unused(state.membership)  # so that the key can be stored once the invitation is spent
    return invitation


def _enrol(state: SiteState, invitation: Invitation, settings: SiteSettings) -> None:
    key, request = new_key(), Enrolment(token=invitation.token, site=invitation.site)
    endpoint = Endpoint(settings.address or invitation.address, invitation.authority, key)
    persist(lambda: endpoint.post(request))
    private_folder(state.folder.path)
    Membership(
        address=invitation.address,
        authority=invitation.authority,
        private_key=private_pem(key).decode(),
        invitation_sha256=invitation.digest,
    ).write(state.membership)
    state.completion.unlink(missing_ok=True)
    state.log_departure("enrolment", {"public_key": public_pem(key)}, Envelope(request.encode()))
    log.info("%s has enrolled. The invitation is spent, and can be deleted.", invitation.site)
