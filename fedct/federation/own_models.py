"""The models that sites have trained alone and offered to one another, as the coordinator holds them."""

import logging
import threading
from pathlib import Path

import safetensors.torch

from fedct.federation.first_model import first_model
from fedct.federation.history import History
from fedct.federation.messages import Offer, Offers, Refusal
from fedct.federation.roster import RosterFile
from fedct.federation.server_folder import ServerFolder, StudyFolder
from fedct.federation.study import Plan
from fedct.federation.weights import flatten, load_raw, raw_bytes
from fedct.storage.atomic_write import write_file
from fedct.storage.model_file import load_model, save_model, stated_id

log = logging.getLogger(__name__)


class OwnModels:
    def __init__(
        self,
        server: ServerFolder,
        folder: StudyFolder,
        plan: Plan,
        history: History,
        max_epsilon: float | None,
    ) -> None:
        self._server, self._folder, self._plan, self._history = server, folder, plan, history
        self._roster, self._max_epsilon = RosterFile(server), max_epsilon
        self._lock = threading.RLock()

    def take(self, method: str, site: str, offer: Offer, weights: bytes) -> None:
        """Without weights, it only says that nobody need wait for this site."""
        path, spent = self._folder.own_model(method, site), offer.privacy
        if site not in self._history.trainers(method):
            raise Refusal("not_a_trainer")
        with self._lock:  # whoever saw the answer before the model would stop waiting, and miss it
            write_file(_answered(path), b"", replace=True)
            if not weights:
                return
            if self._max_epsilon and not (spent and spent.study_epsilon <= self._max_epsilon):
                raise Refusal("not_private")
            model = load_model(self._folder.model(method)).method
            try:
                load_raw(model, weights)
            except ValueError:
                raise Refusal("malformed") from None
            privacy = {"privacy": spent.model_dump()} if spent else {}
            save_model(path, model, {"alone_at": site, "beside": offer.model_id} | privacy, replace=True)
        log.info("%s offers its own %s to the other sites.", site, method)

    def withdraw(self, site: str) -> None:
        with self._lock:
            self._server.delete_own_models(site)

    def offers(self, method: str) -> Offers:
        sites = sorted(self._history.trainers(method) & self._roster.names("enrolled"))
        paths = {site: self._folder.own_model(method, site) for site in sites}
        with self._lock:
            models = {
                site: name for site, path in paths.items() if path.exists() and (name := stated_id(path))
            }
            awaited = tuple(site for site, path in paths.items() if not _answered(path).exists())
        return Offers(models=models, trainers=tuple(sites), awaited=awaited, max_epsilon=self._max_epsilon)

    def weights(self, method: str, site: str | None) -> bytes:
        """Of a site's own model or, for None, of the one that the study began with."""
        path = (
            self._folder.own_model(method, site)
            if site
            else first_model(self._folder, self._plan, method, begun=True)
        )
        with self._lock:
            if not (path and path.exists()) or (site and site not in self._roster.names("enrolled")):
                raise Refusal("unknown_offer")
            return raw_bytes(flatten(safetensors.torch.load_file(path))).tobytes()


def _answered(path: Path) -> Path:
    return path.with_suffix(".answered")
