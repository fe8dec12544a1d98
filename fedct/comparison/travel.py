"""A site's own model on its way to the other sites, and theirs on the way here."""

import copy
import logging
import time
from collections.abc import Iterator

from fedct.core.methods.method import Method
from fedct.federation.connection_faults import RefusedError
from fedct.federation.fleet_connection import Endpoint
from fedct.federation.messages import Enquiry, Offer, Offers, Privacy
from fedct.federation.weights import flatten, load_raw
from fedct.storage.model_file import Model

log = logging.getLogger(__name__)

_LONGEST_PAUSE_S = 30


class Travel:
    """Raises UnreachableError and RefusedError."""

    def __init__(self, endpoint: Endpoint, site: str, federated: Model) -> None:
        self._endpoint, self._site, self._federated = endpoint, site, federated

    def offers(self) -> Offers:
        answer = self._endpoint.post(Enquiry(model_id=self._federated.id))
        return Offers.decode(answer.content, "The coordinator's answer")

    def offer(self, own: Model, privacy: Privacy | None) -> None:
        if self.offers().models.get(self._site) != own.id:
            weights = flatten(own.method.learned_state())
            self._endpoint.post(Offer(model_id=self._federated.id, privacy=privacy), weights)

    def decline(self, *, withdraw: bool) -> None:
        """So that nobody waits for this site. An earlier offer stands, unless it is withdrawn."""
        offers = self.offers()
        if self._site in offers.awaited or (withdraw and self._site in offers.models):
            self._endpoint.post(Offer(model_id=self._federated.id))

    def visitors(self, wait_s: float) -> Iterator[tuple[str, Method]]:
        """Each other site's model, as it is offered. Only weights come: the network is the federated model's."""
        give_up_s, pause_s, seen = time.monotonic() + wait_s, 0.5, {self._site}
        method = copy.deepcopy(self._federated.method)
        while True:
            offers = self.offers()
            for site in sorted(offers.models.keys() - seen):
                seen.add(site)
                try:
                    load_raw(
                        method, self._endpoint.post(Enquiry(model_id=self._federated.id, site=site)).content
                    )
                except (RefusedError, ValueError) as error:
                    log.warning("Left out the model of %s: %s", site, error)
                else:
                    yield site, method
            awaited = ", ".join(sorted(set(offers.awaited) - seen))
            if not awaited:
                return
            if time.monotonic() >= give_up_s:
                log.info(
                    "%s may still offer a model. To score it, run this again later, or add --wait.", awaited
                )
                return
            if pause_s < 1:
                log.info("Waiting for the model of %s.", awaited)
            time.sleep(max(0, min(pause_s, give_up_s - time.monotonic())))
            pause_s = min(2 * pause_s, _LONGEST_PAUSE_S)
