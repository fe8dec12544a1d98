"""The coordinator's answers to fedct's own calls: greetings, enrolments and reports."""

from typing import TypeVar

from fedct.errors import InputError
from fedct.federation.coordinator import Coordinator
from fedct.federation.messages import ENROL_PATH, GREET_PATH, Enrolment, Greeting, Refusal, Report
from fedct.federation.records import NewerVersionError, Record
from fedct.federation.roster import RosterFile

R = TypeVar("R", bound=Record)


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
                self._coordinator.limit(greeting.site, greeting.methods, greeting.private)
            return self._coordinator.welcome(self._authority_pem).encode()
        if path == ENROL_PATH:
            enrolment = _decoded(Enrolment, body)
            self._roster.enrol(enrolment.site, enrolment.token, key)
        else:
            self._coordinator.deliveries.take_report(self._site(key), _decoded(Report, body))
        return b""

    def _site(self, key: str) -> str:
        if (site := self._roster.site_with(key)) is None:
            raise Refusal("unknown_site")
        return site


def _decoded(kind: type[R], body: bytes) -> R:
    try:
        return kind.decode(body, "The request")
    except InputError as error:
        raise Refusal("newer_version" if isinstance(error, NewerVersionError) else "malformed") from None
