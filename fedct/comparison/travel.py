"""A site's own model on its way to the other sites, and theirs on the way here."""

import copy
import logging
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from fedct.core.methods.method import Method
from fedct.errors import InputError
from fedct.federation.connection_faults import RefusedError
from fedct.federation.fleet_connection import Endpoint
from fedct.federation.messages import Enquiry, Offer, Offers, Privacy
from fedct.federation.site_state import SiteState
from fedct.federation.weights import flatten, load_raw
from fedct.storage.home import find_site
from fedct.storage.model_file import Model

log = logging.getLogger(__name__)

_LONGEST_PAUSE_S = 30


class Travel:
    """Raises the errors of `connection_faults`."""

    def __init__(self, endpoint: Endpoint, site: str, federated: Model) -> None:
        self._endpoint, self._site, self._federated = endpoint, site, federated

    def offers(self) -> Offers:
        answer = self._endpoint.post(Enquiry(model_id=self._federated.id))
        return Offers.decode(answer.content, "The coordinator's answer")

    def initial_model(self) -> Method:
        return self._fetch(Enquiry(model_id=self._federated.id, initial=True))

    def offer(self, own: Callable[[float | None], tuple[Model, Privacy | None]]) -> None:
        """`own` takes the study's max_epsilon. It may spend privacy, so it runs only if the model is welcome."""
        offers = self.offers()
        if self._site not in offers.trainers:
            raise RefusedError(self._endpoint.address, "not_a_trainer")
        model, privacy = own(offers.max_epsilon)
        if offers.models.get(self._site) != model.id:
            weights = flatten(model.method.learned_state())
            self._endpoint.post(Offer(model_id=self._federated.id, privacy=privacy), weights)

    def decline(self) -> None:
        """So that nobody waits for this site. An earlier offer stands."""
        if self._site in self.offers().awaited:
            self._endpoint.post(Offer(model_id=self._federated.id))

    def visitors(self, wait_s: float) -> Iterator[tuple[str, Method]]:
        """Each other site's model, as it is offered."""
        give_up_s, pause_s, seen = time.monotonic() + wait_s, 0.5, {self._site}
        while True:
            offers = self.offers()
            for site in sorted(offers.models.keys() - seen):
                seen.add(site)
                try:
                    method = self._fetch(Enquiry(model_id=self._federated.id, site=site))
                except InputError as error:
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

    def _fetch(self, enquiry: Enquiry) -> Method:
        """Only weights come: the network is the federated model's, which the site's limits have passed."""
        method = copy.deepcopy(self._federated.method)
        try:
            load_raw(method, self._endpoint.post(enquiry).content)
        except ValueError as error:
            raise InputError(f"The coordinator sent {error}. Check that both run the same fedct.") from None
        return method


def withdraw_models(site: str | None = None, *, home: Path | None = None) -> None:
    """Have the coordinator delete every model that this site has offered. It needs none of the site's scans."""
    state = SiteState(find_site(site, home))
    if not state.membership.exists():
        raise InputError(f"{state.folder.name} has joined no study, so it has offered no model.")
    state.endpoint(state.settings()[0]).post(Offer(model_id=None))
