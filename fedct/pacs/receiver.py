"""Takes instances by C-STORE, and acknowledges each only once it is on disk."""

import logging
import socket
import ssl
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from io import BytesIO

from pydicom import uid
from pydicom.filereader import read_partial
from pynetdicom import AE, AllStoragePresentationContexts, evt
from pynetdicom.association import Association
from pynetdicom.events import Event
from pynetdicom.sop_class import Verification  # type: ignore[attr-defined]

from fedct.dicom.decoder import LOSSY_SYNTAXES, MAYBE_LOSSY_SYNTAXES, SYNTAXES
from fedct.errors import InputError
from fedct.pacs.settings import AllowList, PacsSettings
from fedct.pacs.spool import Spool

log = logging.getLogger(__name__)

_MAX_INSTANCE_BYTES = 2 * 2**30
_MAX_PDU_BYTES = 2**20
_SERIES_UID = 0x0020000E
_SUCCESS, _OUT_OF_RESOURCES, _CANNOT_UNDERSTAND = 0x0000, 0xA700, 0xC000
_NOT_AUTHORISED = (0x01, 0x01, 0x03)  # for good, by the service user: the calling title is not recognised
# The first that a caller offers is taken, so none is led to compress with loss. Deflate is left out: it is
# never an image's only syntax on the network, and inflates without bound.
_PREFERRED = sorted(
    SYNTAXES - {uid.DeflatedExplicitVRLittleEndian},
    key=lambda syntax: (
        syntax in LOSSY_SYNTAXES or syntax in MAYBE_LOSSY_SYNTAXES,
        syntax != uid.ExplicitVRLittleEndian,
        syntax not in uid.UncompressedTransferSyntaxes,
        syntax,
    ),
)


@dataclass
class _Visit:
    keys: dict[str, str] = field(default_factory=dict)  # by series
    instances: int = 0
    pending_bytes: int = 0


def send_at_once(event: Event) -> None:
    """Otherwise each small message waits some 40 ms for the acknowledgement of the one before."""
    event.assoc.dul.socket.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # type: ignore[union-attr]


class Receiver:
    def __init__(self, settings: PacsSettings, spool: Spool, tls: ssl.SSLContext | None) -> None:
        self._settings, self._spool, self._tls, self._allowed = settings, spool, tls, AllowList(settings)
        self._visits: dict[Association, _Visit] = {}

    @contextmanager
    def listening(self) -> Iterator[None]:
        node = AE(self._settings.title)
        node.maximum_pdu_size = _MAX_PDU_BYTES
        node.add_supported_context(Verification)
        # An archive sends a study with its reports, and gives up on all of it if one is refused.
        for context in AllStoragePresentationContexts:
            node.add_supported_context(str(context.abstract_syntax), _PREFERRED)
        handlers = [
            (evt.EVT_CONN_OPEN, send_at_once),
            (evt.EVT_REQUESTED, self._admit),
            (evt.EVT_DATA_RECV, self._count),
            (evt.EVT_C_STORE, self._store),
        ]
        address = (self._settings.host, self._settings.port)
        try:
            node.start_server(address, block=False, ssl_context=self._tls, evt_handlers=handlers)  # type: ignore[arg-type]
        except OSError as error:
            raise InputError(
                f"Cannot listen on {address[0]}:{address[1]}: {error.strerror}. Choose another --port or --host."
            ) from None
        try:
            yield
        finally:
            node.shutdown()

    def see_off(self) -> None:
        """Let go of the series of callers that have left, in whatever way."""
        for association in [one for one in list(self._visits) if not one.is_alive()]:
            visit = self._visits.pop(association)
            for key in visit.keys.values():
                self._spool.end(key)
            if visit.instances:
                log.info("Received %d instance(s) from %s.", visit.instances, association.requestor.ae_title)

    def _admit(self, event: Event) -> None:
        caller = event.assoc.requestor
        title = caller.primitive.calling_ae_title  # type: ignore[union-attr]
        if self._allowed.admits(title, caller.address):
            self._visits[event.assoc] = _Visit()
        else:
            log.warning("Refused %s@%s, which --allow does not name.", title, caller.address)
            event.assoc.acse.send_reject(*_NOT_AUTHORISED)
            event.assoc.kill()

    def _count(self, event: Event) -> None:
        if visit := self._visits.get(event.assoc):
            visit.pending_bytes += len(event.data)
            if visit.pending_bytes > _MAX_INSTANCE_BYTES:
                log.warning("Hung up on an instance larger than %d MiB.", _MAX_INSTANCE_BYTES >> 20)
                event.assoc.dul.socket.close()  # type: ignore[union-attr]

    def _store(self, event: Event) -> int:
        visit, content = self._visits[event.assoc], event.encoded_dataset()
        visit.pending_bytes = 0
        try:
            header = read_partial(BytesIO(content), lambda tag, vr, length: tag > _SERIES_UID)
            series_uid = str(header.SeriesInstanceUID)
        except Exception:  # pydicom has no one class for a malformed file
            log.warning("Refused an instance that is damaged, or has no Series Instance UID.")
            return _CANNOT_UNDERSTAND
        if series_uid not in visit.keys:
            visit.keys[series_uid] = self._spool.begin(series_uid)
        try:
            self._spool.store(visit.keys[series_uid], content)
        except OSError as error:
            log.warning("Refused an instance, which its sender may send again: %s.", error)
            return _OUT_OF_RESOURCES
        visit.instances += 1
        return _SUCCESS
