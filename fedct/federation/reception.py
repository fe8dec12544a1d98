"""The coordinator's answers to fedct's own calls: greetings, enrolments, reports and comparisons."""

from fedct.errors import InputError
from fedct.federation.coordinator import Coordinator
from fedct.federation.messages import (
    COMPARISON_PATH,
    ENQUIRY_PATH,
    ENROL_PATH,
    GREET_PATH,
    OFFER_PATH,
    Comparison,
    Enquiry,
    Enrolment,
    Greeting,
    Offer,
    Refusal,
    Report,
)
from fedct.federation.records import NewerVersionError, Record
from fedct.federation.roster import RosterFile


class Reception:
    def __init__(self, roster: RosterFile, coordinator: Coordinator, authority_pem: str) -> None:
        self._roster, self._coordinator, self._authority_pem = roster, coordinator, authority_pem

    def answer(self, path: str, key: str, body: bytes) -> bytes:
        """`key` has signed the body. Raises a Refusal."""
        if path == GREET_PATH:
            greeting = _decoded(Greeting, body)
            if greeting.token:
                self._roster.check_invitation(greeting.site, greeting.token, key)
            elif self._site(key) != greeting.site:
                raise Refusal("unknown_site")
            elif greeting.methods is not None:
                self._coordinator.limit(
                    greeting.site, greeting.methods, greeting.private, greeting.evaluate_only
                )
            return self._coordinator.welcome(self._authority_pem).encode()
        if path == ENROL_PATH:
            enrolment = _decoded(Enrolment, body)
            self._roster.enrol(enrolment.site, enrolment.token, key)
            return b""
        site, deliveries, own_models = (
            self._site(key),
            self._coordinator.deliveries,
            self._coordinator.own_models,
        )
        if path == ENQUIRY_PATH:
            enquiry = _decoded(Enquiry, body)
            method = deliveries.method_of(enquiry.model_id)
            if enquiry.site or enquiry.initial:
                return own_models.weights(method, enquiry.site)
            return own_models.offers(method).encode()
        if path == OFFER_PATH:
            record, _, weights = body.partition(b"\n")
            offer = _decoded(Offer, record)
            if offer.model_id:
                own_models.take(deliveries.method_of(offer.model_id), site, offer, weights)
            else:
                own_models.withdraw(site)
        elif path == COMPARISON_PATH:
            deliveries.take_comparison(site, _decoded(Comparison, body))
        else:
            deliveries.take_report(site, _decoded(Report, body))
        return b""

    def _site(self, key: str) -> str:
        if (site := self._roster.site_with(key)) is None:
            raise Refusal("unknown_site")
        return site


def _decoded[R: Record](kind: type[R], body: bytes) -> R:
    try:
        return kind.decode(body, "The request")
    except InputError as error:
        raise Refusal("newer_version" if isinstance(error, NewerVersionError) else "malformed") from None
