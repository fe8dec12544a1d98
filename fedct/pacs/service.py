"""Runs the three parts: receiving and forwarding in threads, and denoising in the caller's."""

import logging
import threading
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from pynetdicom import _config

from fedct.dicom.pair_series import matching_slices
from fedct.dicom.read_series import summary, survey
from fedct.dicom.series import Series
from fedct.dicom.write_series import write_derived
from fedct.errors import FedctError
from fedct.pacs.forwarder import Forwarder
from fedct.pacs.receiver import Receiver
from fedct.pacs.settings import Destination, PacsSettings, tls_contexts
from fedct.pacs.spool import Spool
from fedct.workflows.denoiser import Denoiser

log = logging.getLogger(__name__)

_POLL_S, _DISK_RETRY_S = 0.1, 10.0
_MOST_ATTEMPTS = 5


def serve(settings: PacsSettings, stop: threading.Event | None = None, **denoising: Any) -> None:
    """Serve until `stop` is set. `denoising` takes the options of `denoise`, such as `site` and `model`."""
    _config.LOG_HANDLER_LEVEL = "none"  # it would describe every message, whether or not anyone listens
    stop, spool, (receiving_tls, forwarding_tls) = (
        stop or threading.Event(),
        Spool(settings.title),
        tls_contexts(settings),
    )
    receiver = Receiver(settings, spool, receiving_tls)
    forwarder = Forwarder(settings.title, Destination.parse(settings.forward), spool, forwarding_tls)
    # A new one for each series, so that a newer model or calibration counts without a restart.
    new_denoiser = partial(Denoiser, **denoising)
    new_denoiser().load()
    forwarding = threading.Thread(target=forwarder.run, args=(stop,), daemon=True)
    with spool.held(), receiver.listening():
        log.info(
            "Listening as %s on %s:%d, and forwarding to %s. Work is kept in %s.",
            *(settings.title, settings.host, settings.port, settings.forward, spool.folder),
        )
        forwarding.start()
        try:
            while not stop.wait(_POLL_S):
                receiver.see_off()
                try:
                    for job in spool.ready(settings.wait_s)[:1]:
                        _work(job, spool, new_denoiser)
                    spool.forget_done(settings.keep_days)
                except OSError as error:
                    log.warning("Cannot go on, and will try again: %s", error)
                    stop.wait(_DISK_RETRY_S)
        finally:
            stop.set()
            forwarding.join(5)


def _work(job: Path, spool: Spool, new_denoiser: Callable[[], Denoiser]) -> None:
    try:
        if spool.count_attempt(job) > _MOST_ATTEMPTS:
            raise FedctError(f"The service ended {_MOST_ATTEMPTS} times while it worked on this series.")
        faults = _denoise(job, spool, new_denoiser)
    except OSError:
        raise
    except Exception as error:  # one series must not end the service
        faults = [str(error) if isinstance(error, FedctError) else repr(error)]
    finally:
        spool.end_attempt()
    place = spool.finish(job, failed=bool(faults))
    if faults:
        log.error("Not all of %s was denoised: %s", place, " ".join(faults).replace(str(job), str(place)))


def _pass_of(series: Series, received: list[Series]) -> str:
    """Passes over the same positions must stay apart, though they share all else."""
    repeated = any(
        matching_slices(series, other)
        for other in received
        if other is not series and other.protocol.kernel == series.protocol.kernel
    )
    return f"pass {series.headers[0].acquisition} {series.protocol.thickness_mm}" if repeated else "only"


def _denoise(job: Path, spool: Spool, new_denoiser: Callable[[], Denoiser]) -> list[str]:
    """Queue a result for each stack. Returns what went wrong with images that should have had one."""
    found = survey(job, decode="all")
    for line in summary(sorted(found.needless)):
        log.info("Skipped %s", line)
    for part, series in enumerate(found.series):
        if series.denoised:
            log.info("Skipped %d image(s) that fedct has denoised.", len(series))
            continue
        slices_hu, derivation = new_denoiser().derive(series)
        with spool.result(job, part) as folder:
            write_derived(series, slices_hu, folder, derivation, repeatable=_pass_of(series, found.series))
        log.info("Denoised %d image(s).", len(series))
    return summary([entry for entry in found.skipped if entry not in found.needless])
