"""Run a study as its coordinator."""

import logging
from collections.abc import Mapping
from contextlib import closing
from pathlib import Path
from typing import Any

from fedct.errors import FedctError
from fedct.federation.address import DEFAULT_ADDRESS, Address
from fedct.federation.certificates import Authority
from fedct.federation.coordinator import Coordinator
from fedct.federation.gateway import Gateway, listen
from fedct.federation.history import History
from fedct.federation.model_registry import ModelRegistry
from fedct.federation.reception import Reception
from fedct.federation.records import is_locked, locked
from fedct.federation.roster import RosterFile
from fedct.federation.server_folder import ServerFolder, StudyFolder
from fedct.federation.spool import emptied
from fedct.federation.study import Study
from fedct.federation.study_settings import StudySettings, choose_study
from fedct.federation.superlink import SuperLink
from fedct.storage.atomic_write import remove_drafts, write_file
from fedct.storage.home import private_folder
from fedct.storage.model_file import stated_id
from fedct.tracking import Tracker

log = logging.getLogger(__name__)


def run_server(
    config: Path | None = None,
    options: Mapping[str, Any] | None = None,
    *,
    new: bool = False,
    exit_when_done: bool = False,
    home: Path | None = None,
) -> dict[str, Path]:
    """Begin or resume a study, and return each method's final model.

    `options` are study settings, laid over those of the `config` file. `new` sets the current study aside.
    Unless `exit_when_done`, it then serves late joiners and reports until it is interrupted.
    """
    server = ServerFolder.under(home)
    busy = f"A server is already running on {server.path}. Stop it first, or see 'fedct server status'."
    if is_locked(server.path):
        raise FedctError(busy)
    folder, study, settings = choose_study(server, config, options or {}, new)
    roster = RosterFile(server)
    address = Address.parse(settings.address or roster.read().address or DEFAULT_ADDRESS)
    bound = Address.parse(settings.listen) if settings.listen else address.listener()
    with (
        listen(bound) as listener,
        locked(private_folder(server.path), busy=busy),
        emptied(server.spool) as spool,
    ):
        with roster.edit() as edited:
            edited.address = str(address)
        _prepare(server, folder, study, settings)
        name = f"study {folder.path.name}"
        store = settings.tracking_uri or server.tracking_store
        with closing(Tracker(store, study.id, name, study.plan.flat(), server.artifacts)) as tracker:
            link, authority = SuperLink(spool), Authority(server.path)
            coordinator = Coordinator(server, folder, study, settings, link, History(folder.history, tracker))
            tracker.follow_with(
                ModelRegistry(folder, study, coordinator.deliveries.methods, server.artifacts).update
            )
            reception = Reception(roster, coordinator, authority.certificate_pem)
            with Gateway(
                link, roster, reception.answer, spool, lambda: coordinator.deliveries.largest_bytes
            ).serving(listener, authority):
                log.info("Running %s: %s, %d rounds.", name, ", ".join(study.plan.methods), study.plan.rounds)
                _announce(address, bound, roster)
                coordinator.train()
                tracker.finish()
                log.info("The study is complete. See its scores with 'fedct server status' or 'fedct ui'.")
                if not exit_when_done:
                    log.info("Staying up for late joiners and reports. Press Ctrl+C to stop.")
                coordinator.deliver(forever=not exit_when_done)
    return {method: folder.model(method) for method in study.plan.methods}


def _prepare(server: ServerFolder, folder: StudyFolder, study: Study, settings: StudySettings) -> None:
    """Store the study, and clear away what a kill left behind."""
    server.path.chmod(0o700)  # a restore from a backup may have opened it
    server.activity.unlink(missing_ok=True)
    remove_drafts(private_folder(folder.path))
    for name, method in study.plan.methods.items():
        copy = folder.initial_model(name)
        for path in settings.init:
            if copy.exists() and stated_id(copy) == method.initial_model:
                break
            if path.exists() and stated_id(path) == method.initial_model:
                write_file(copy, path.read_bytes(), replace=True)
    study.write(folder.definition)


def _announce(address: Address, bound: Address, roster: RosterFile) -> None:
    if bound.is_loopback:
        log.info(
            "Listening on %s, for this machine only. For other machines, add --address HOST:PORT.", bound
        )
    else:
        log.info("Listening on %s.", bound)
    if not (expected := roster.names("enrolled", "invited")):
        log.info("In another terminal, invite each site: fedct server invite SITE -o SITE.invite")
    for site in sorted(expected):
        told = Address.parse(roster.read().sites[site].address or str(address))
        if told.port != address.port or told.is_loopback != address.is_loopback:
            log.warning(
                "%s was invited to %s. Unless that leads here, invite it again or have it use --address.",
                site,
                told,
            )
