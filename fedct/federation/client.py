"""Take part in a study as a site."""

import logging
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from fedct.core.hardware import choose_devices
from fedct.errors import FedctError
from fedct.federation.connection_faults import DistrustError, UnreachableError
from fedct.federation.fleet_connection import persist
from fedct.federation.outbox import send_kept_reports
from fedct.federation.records import is_locked, locked
from fedct.federation.site_enrolment import Applicant, announce, unused_invitation
from fedct.federation.site_privacy import require_ledgers, unprotected_updates
from fedct.federation.site_state import SiteSettings, SiteState
from fedct.federation.site_worker import SiteWorker
from fedct.progress import Progress, silent
from fedct.storage.atomic_write import remove_drafts
from fedct.storage.home import SiteFolder, private_folder
from fedct.workflows.privacy_budget import Budget
from fedct.workflows.site_data import index_site
from fedct.workflows.team import training_on

log = logging.getLogger(__name__)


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
    `data`. The invitation is spent only once the settings, the data and the study prove acceptable.
    """
    state = SiteState(SiteFolder.named(site, home))
    invitation = unused_invitation(state, invite)
    settings, preferences = state.settings(config, options, invited=invitation is not None)
    data = settings.data_folder(site)
    require_ledgers(state, settings)
    busy = f"{site} has already joined from another process on this machine. Stop that one first."
    if is_locked(state.folder.path):
        raise FedctError(busy)
    devices = choose_devices(settings.device)
    if settings.privacy or preferences.given["data"] != state.remembered().get("data"):
        patients = index_site(
            data, progress
        )  # a mistaken folder or cohort is refused at once, and not remembered
    if settings.privacy:
        Budget(state.folder, settings.privacy).admit(patients)
        if count := unprotected_updates(state):
            log.warning(
                "%d update(s) have left this site without privacy. Epsilon does not cover them.", count
            )
    with locked(private_folder(state.folder.path), busy=busy):
        state.folder.path.chmod(0o700)  # a restore from a backup may have opened it
        remove_drafts(state.folder.path)
        load = partial(state.data, settings, device=devices[0], progress=progress)
        worker = SiteWorker(state, settings, load, devices[0], progress)
        if invitation:
            applicant = Applicant.of(state, settings, invitation)
            worker.prepare(persist(applicant.greet))
            preferences.write(state.preferences)  # first, so that no key is ever stored without its limits
            applicant.enrol()
        else:
            preferences.write(state.preferences)
        with training_on(devices, private=bool(settings.privacy)):
            _work(state, settings, worker)
    return state.folder.models()


def _work(state: SiteState, settings: SiteSettings, worker: SiteWorker) -> None:
    address, was_connected = state.endpoint(settings).address, False

    def take_part() -> None:
        nonlocal was_connected
        try:
            worker.prepare(announce(state, settings))
            with state.endpoint(settings).connect() as connection:
                was_connected = True
                log.info("%s is connected to %s, and waits for its tasks.", state.folder.name, address)
                send_kept_reports(state, settings)
                worker.reconnected()
                while not (worker.done or worker.error):
                    connection.answer_next(worker.handle)
        except DistrustError as error:
            if was_connected:  # the setup is right, so a clock has drifted or a network is in between for now
                raise UnreachableError(str(error)) from None
            raise

    with suppress(UnreachableError):
        persist(take_part, lambda _: not (worker.error or state.completion.exists()))
    if worker.error:
        raise worker.error
    if not worker.done:
        log.info("Cannot reach %s, but this site holds the final models of its study.", address)
