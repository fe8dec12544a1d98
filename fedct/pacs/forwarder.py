"""Sends results on by C-STORE, and deletes each only once the destination has it."""

import logging
import ssl
import threading
import time
from contextlib import suppress
from pathlib import Path

from pydicom import dcmread, uid
from pynetdicom import AE, evt
from pynetdicom.association import Association
from pynetdicom.status import STATUS_SUCCESS, STATUS_WARNING, code_to_category

from fedct.pacs.receiver import send_at_once
from fedct.pacs.settings import Destination
from fedct.pacs.spool import Spool
from fedct.presence import present_in

log = logging.getLogger(__name__)

_POLL_S, _FIRST_RETRY_S, _LONGEST_RETRY_S = 0.1, 1.0, 15.0
_HELD_ALREADY = 0x0111


class _NotDelivered(Exception):
    pass


class Forwarder:
    def __init__(
        self, title: str, destination: Destination, spool: Spool, tls: ssl.SSLContext | None
    ) -> None:
        self._destination, self._spool, self._tls = destination, spool, tls
        self._node = AE(title)
        self._node.connection_timeout = 10
        # Apart, so that an archive that takes both gets the files as they are.
        for syntax in (uid.ExplicitVRLittleEndian, uid.ImplicitVRLittleEndian):
            self._node.add_requested_context(uid.CTImageStorage, syntax)

    def run(self, stop: threading.Event) -> None:
        """Each series is retried for ever, on its own clock, so one that is refused holds up no other."""
        retries: dict[Path, tuple[float, float, str]] = {}  # when, after how long, and why
        while not stop.wait(_POLL_S):
            for folder in sorted(self._spool.outgoing.glob("*/")):
                due_s, pause_s, said = retries.get(folder, (0, _FIRST_RETRY_S / 2, ""))
                if time.monotonic() < due_s:
                    continue
                try:
                    self._send(folder, stop)
                    retries.pop(folder, None)
                except Exception as error:  # this thread must outlive whatever a destination or a disk does
                    if str(error) != said:
                        log.warning("Cannot forward to %s: %s. %s waits.", self._destination, error, folder)
                    pause_s = min(2 * pause_s, _LONGEST_RETRY_S)
                    retries[folder] = (time.monotonic() + pause_s, pause_s, str(error))

    def _send(self, folder: Path, stop: threading.Event) -> None:
        files = present_in(folder, "*.dcm")
        association = self._associate()
        try:
            for file in files:
                if stop.is_set():
                    return
                status = association.send_c_store(dcmread(file)).get("Status")
                if status is None:
                    raise _NotDelivered("it did not answer")
                if status != _HELD_ALREADY and code_to_category(status) not in (
                    STATUS_SUCCESS,
                    STATUS_WARNING,
                ):
                    raise _NotDelivered(f"it refused an image with status 0x{status:04X}")
                file.unlink()
        finally:
            with suppress(RuntimeError):
                association.release()
        folder.rmdir()
        log.info("Forwarded %d image(s) to %s.", len(files), self._destination)

    def _associate(self) -> Association:
        to = self._destination
        association = self._node.associate(
            *(to.host, to.port),
            ae_title=to.title,
            tls_args=(self._tls, to.host) if self._tls else None,
            evt_handlers=[(evt.EVT_CONN_OPEN, send_at_once)],
        )
        if association.is_rejected:
            raise _NotDelivered(f"it rejects the caller {self._node.ae_title}, or is not called {to.title}")
        if association.rejected_contexts and not association.accepted_contexts:
            raise _NotDelivered("it does not store uncompressed CT images")
        if not association.is_established:
            raise _NotDelivered("it does not answer" + ", or TLS failed" * bool(self._tls))
        return association
