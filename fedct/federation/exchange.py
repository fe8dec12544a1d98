"""One task, put to any number of sites, and what comes back."""

import logging
from collections.abc import Callable, Iterator, Mapping

from fedct.errors import InputError
from fedct.federation.envelope import Envelope
from fedct.federation.messages import Failure, Reply
from fedct.federation.superlink import Session, SuperLink, Ticket

log = logging.getLogger(__name__)


class Exchange[T]:
    """Asks each connection once, so a site that restarts is asked again and one that fails is left alone."""

    def __init__(
        self,
        link: SuperLink,
        task: Callable[[Session], Envelope],
        accept: Callable[[str, Reply, Envelope], T],
    ) -> None:
        """`accept` turns a site's reply into a result, or rejects it with a ValueError that says what it held."""
        self._link, self._task, self._accept = link, task, accept
        self._asked: dict[str, Session] = {}
        self._open: dict[str, Ticket] = {}
        self.faults: dict[str, str] = {}
        self.spent: set[str] = set()  # the sites whose privacy budget allows no more

    def ask(self, online: Mapping[str, Session]) -> None:
        due: dict[int, tuple[Envelope, list[Session]]] = {}  # sites that get the same task share one copy
        for site, session in online.items():
            if self._asked.get(site) != session:
                task = self._task(session)
                due.setdefault(id(task), (task, []))[1].append(session)
        for task, sessions in due.values():
            for ticket in self._link.send(sessions, task):
                site = ticket.session.site
                self._withdraw(site)
                self._asked[site], self._open[site] = ticket.session, ticket

    def asked(self, site: str) -> Session:
        return self._asked[site]

    def awaited(self, online: Mapping[str, Session]) -> set[str]:
        """Who is at work on it. A site whose heartbeat has stopped is not awaited, but may still answer."""
        return self._open.keys() & online.keys()

    def collect(self) -> Iterator[tuple[str, T]]:
        """The results that have arrived since the last call. A reply belongs to the site that was asked."""
        for site, ticket in list(self._open.items()):
            try:
                if (envelope := self._link.reply(ticket)) is None:
                    continue
                self._withdraw(site)  # which frees the disk for what `accept` may write
                reply = Reply.decode(envelope.record, site)
                if reply.failure == Failure.BUDGET_SPENT:
                    self.spent.add(site)
                    self.faults[site] = "has spent its privacy budget"
                    continue
                if reply.failure:
                    raise ValueError(f"the error code {reply.failure}")
                result = self._accept(site, reply, envelope)
            except (InputError, ValueError) as error:
                self.fault(site, f"sent {error if isinstance(error, ValueError) else 'an unreadable reply'}")
            else:
                self.faults.pop(site, None)
                self.spent.discard(site)
                yield site, result

    def close(self) -> None:
        for site in list(self._open):
            self.fault(site, "did not answer in time")

    def fault(self, site: str, reason: str) -> None:
        log.warning("%s %s.", site, reason)
        self.faults[site] = reason
        self._withdraw(site)

    def _withdraw(self, site: str) -> None:
        if ticket := self._open.pop(site, None):
            self._link.close(ticket)
