"""The models that sites have trained alone and offered to one another, as the coordinator holds them."""

import logging
import threading
from pathlib import Path

import safetensors.torch

from fedct.federation.history import History
from fedct.federation.messages import Offer, Offers, Refusal
from fedct.federation.roster import RosterFile
from fedct.federation.server_folder import StudyFolder
from fedct.federation.weights import flatten, load_raw, raw_bytes
from fedct.storage.atomic_write import write_file
from fedct.storage.model_file import load_model, save_model, stated_id

log = logging.getLogger(__name__)


class OwnModels:
    def __init__(self, folder: StudyFolder, roster: RosterFile, history: History, private: bool) -> None:
        """With `private`, the study takes only what was trained with differential privacy."""
        self._folder, self._roster, self._history, self._private = folder, roster, history, private
        self._lock = threading.RLock()

    def take(self, method: str, site: str, offer: Offer, weights: bytes) -> None:
        """An offer without weights withdraws an earlier one."""
        path = self._folder.own_model(method, site)
        if site not in self._history.trainers(method):
            raise Refusal("not_a_trainer")
        with self._lock:
            if not weights:
                write_file(_declined(path), b"", replace=True)
                path.unlink(missing_ok=True)
                return
            if self._private and not offer.privacy:
                raise Refusal("not_private")
            model = load_model(self._folder.model(method)).method
            try:
                load_raw(model, weights)
            except ValueError:
                raise Refusal("malformed") from None
            privacy = {"privacy": offer.privacy.model_dump()} if offer.privacy else {}
            save_model(path, model, {"alone_at": site, "beside": offer.model_id} | privacy, replace=True)
        log.info("%s offers its own %s to the other sites.", site, method)

    def offers(self, method: str) -> Offers:
        """A revoked site's model is no longer handed out."""
        sites = sorted(self._history.trainers(method) & self._roster.names("enrolled"))
        paths = {site: self._folder.own_model(method, site) for site in sites}
        with self._lock:
            models = {
                site: name for site, path in paths.items() if path.exists() and (name := stated_id(path))
            }
        awaited = (
            site for site, path in paths.items() if site not in models and not _declined(path).exists()
        )
        return Offers(models=models, awaited=tuple(awaited))

    def weights(self, method: str, site: str) -> bytes:
        path = self._folder.own_model(method, site)
        with self._lock:
            if site not in self._roster.names("enrolled") or not path.exists():
                raise Refusal("unknown_offer")
            return raw_bytes(flatten(safetensors.torch.load_file(path))).tobytes()


def _declined(path: Path) -> Path:
    return path.with_suffix(".declined")
