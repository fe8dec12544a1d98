"""The round loop: gather the sites, train each method, and deliver the final models."""

import functools
import logging
import time
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from itertools import accumulate

from fedct.errors import InputError
from fedct.federation.deliveries import Deliveries
from fedct.federation.envelope import Envelope
from fedct.federation.exchange import Exchange
from fedct.federation.first_model import first_model, on_public_base
from fedct.federation.global_model import GlobalModel
from fedct.federation.history import History
from fedct.federation.messages import Task, Training, Welcome
from fedct.federation.own_models import OwnModels
from fedct.federation.roster import RosterFile
from fedct.federation.server_folder import ServerFolder, StudyFolder
from fedct.federation.spool import emptied
from fedct.federation.study import Activity, Event, Study, mean_figures
from fedct.federation.study_settings import StudySettings
from fedct.federation.superlink import Session, SuperLink
from fedct.federation.update_checks import (
    CheckedUpdate,
    UpdateChecks,
    bounded,
    plain_sizes,
    shares,
    usual_size,
)
from fedct.federation.weights import base_digest, carried_state, flatten
from fedct.presence import is_present
from fedct.storage.atomic_write import when_space_allows
from fedct.storage.model_file import load_model, save_model, stated_id

log = logging.getLogger(__name__)

_TICK_S = 1  # how soon a deadline, a lost heartbeat or a revocation is noticed


class Coordinator:
    def __init__(
        self,
        server: ServerFolder,
        folder: StudyFolder,
        study: Study,
        settings: StudySettings,
        link: SuperLink,
        history: History,
    ) -> None:
        self._server, self._folder, self._study, self._settings = server, folder, study, settings
        self._link, self._history = link, history
        self._roster = RosterFile(server)
        self._online: dict[str, Session] = {}
        self._site_methods: dict[str, Collection[str]] = {}
        self._evaluate_only: set[str] = set()
        self._private: dict[str, bool] = {}
        self._quorum, self._lacking, self._gathered = settings.min_sites or 1, 0, False
        self._open_round: tuple[Exchange[CheckedUpdate], int, float] | None = None  # its number and deadline
        self._activity: Activity | None = None
        self._held_stages: dict[Session, int] = {}  # the last stage that each connection trained
        self.deliveries = Deliveries(folder, study, link, history)
        self.own_models = OwnModels(server, folder, study.plan, history, settings.max_epsilon)

    def train(self) -> None:
        """Run the rounds that remain, saving each method's model as it finishes."""
        rounds_before = 0
        for name, method_plan in self._study.plan.methods.items():
            if name not in self.deliveries.methods:
                model, self._held_stages = self._resume(name), {}
                while model.rounds_done < method_plan.rounds:
                    self._gather(name)
                    if self._settings.max_epsilon or any(map(self._private.get, self._trainers(name))):
                        model = on_public_base(self._folder, self._study.plan, model)
                    self._run_round(model, rounds_before + model.rounds_done + 1)
                self._finish(model)
            rounds_before += method_plan.rounds

    def deliver(self, *, forever: bool) -> None:
        """Serve the final models: for ever, or until every enrolled site has them or has had its chance."""
        give_up_s = time.monotonic() + self._settings.gather_s
        deadline_s = give_up_s + self._settings.round_deadline_s
        self._tend(0)
        while True:
            if not forever:
                now_s, busy = time.monotonic(), self.deliveries.under_way(self._online)
                missing = {
                    site
                    for method in self.deliveries.methods
                    for site in self._roster.names("enrolled") - self._history.holders(method)
                    if self._takes(site, method)
                }
                if now_s > deadline_s or (not busy and (not missing or now_s > give_up_s)):
                    break
            self._tend()
        if missing:
            log.warning("Not delivered to %s. Start the server again to serve them.", _listed(missing))

    def welcome(self, authority_pem: str) -> Welcome:
        plans = self._study.plan.methods
        ends = dict(zip(plans, accumulate(plan.rounds for plan in plans.values()), strict=True))
        return Welcome(
            authority=authority_pem,
            recipes={
                name: plans[name].recipe for name in sorted(plans, key=self.deliveries.methods.__contains__)
            },
            study=self._study.id,
            rounds={name: (end - plans[name].rounds + 1, end) for name, end in ends.items()},
            max_epsilon=self._settings.max_epsilon,
        )

    def limit(self, site: str, methods: Collection[str], private: bool, evaluate_only: bool) -> None:
        """Ask this site for no other methods, and do not wait for it in them."""
        self._site_methods[site], self._private[site] = methods, private
        (self._evaluate_only.add if evaluate_only else self._evaluate_only.discard)(site)

    def _gather(self, method: str) -> None:
        """Wait for a quorum.

        The first round after a start also waits a while: for the sites of the last round or, in a new study
        without `min_sites`, for all who are invited.
        """
        self._tend(0)
        while not self._count(len(self._trainers(method))):
            self._tend()
        if self._gathered:
            return
        returning = {site for event in self._history.rounds(method)[-1:] for site in event.sites}
        give_up_s, said = time.monotonic() + self._settings.gather_s, set[str]()
        while time.monotonic() < give_up_s:
            expected = self._roster.names("enrolled", "invited")
            if returning or self._settings.min_sites:
                expected &= returning
            if not (
                missing := {site for site in expected - self._online.keys() if self._trains(site, method)}
            ):
                break
            if said != (said := missing):
                log.info(
                    "Waiting up to %.0f s for %s. A site that comes later joins the open round.",
                    give_up_s - time.monotonic(),
                    _listed(missing),
                )
            self._tend()
        self._gathered = True

    def _run_round(self, model: GlobalModel, number: int) -> None:
        method, step, started_s = model.recipe.method, model.rounds_done, time.monotonic()
        if model.first_step == 0:
            log.info("Next, %s trains its stage %s.", method, model.stage)
        last_size = self._history.rounds(method)[-1].usual_size if model.first_step else None
        with emptied(self._server.spool / "round") as spool:
            checks = UpdateChecks(model, self._study.id, number, spool, self._settings.max_epsilon)
            exchange = Exchange(self._link, self._tasks(model, number), checks.accept)
            updates = dict(sorted(self._await_updates(exchange, method, number, last_size).items()))
            self._held_stages = {
                s: self._held_stages[s] for s in self._held_stages.keys() & self._online.values()
            }
            self._held_stages |= {exchange.asked(site): model.stage_index for site in updates}
            claims = {site: update.training_slices for site, update in updates.items()}
            counted = shares(claims, self._settings.max_share_ratio, self._settings.max_share)
            usual = usual_size(plain_sizes(updates.values()), last_size)
            model.advance(
                [
                    (bounded(one.change, one.size, one.usual(usual)), counted[site])
                    for site, one in updates.items()
                ]
            )
        event = Event(
            kind="round",
            time_s=time.time(),
            method=method,
            step=step,
            scores={site: update.scores for site, update in updates.items() if update.scores},
            sites=tuple(updates),
            faults=exchange.faults,
            duration_s=time.monotonic() - started_s,
            capped=tuple(site for site, claim in claims.items() if claim and claim > counted[site]),
            privacy={site: update.privacy for site, update in updates.items() if update.privacy},
            usual_size=usual,
        )
        when_space_allows(lambda: model.save(self._folder.checkpoint, event), self._folder.checkpoint)
        when_space_allows(lambda: self._history.add(event), self._folder.history)
        means = mean_figures(event.scores.values())
        quality = f"; it began at {means['psnr']:.2f} dB (input {means['input_psnr']:.2f})" if means else ""
        rounds = self._study.plan.rounds
        log.info(
            "Round %d/%d: %s in %.1f s%s.",
            number,
            rounds,
            _listed(updates) or "no site",
            event.duration_s,
            quality,
        )

    def _tasks(self, model: GlobalModel, number: int) -> Callable[[Session], Envelope]:
        """A connection that has trained in an earlier round gets only the stages that have changed since."""
        plan, base_sha256 = self._study.plan, base_digest(model.method, model.stage)
        score = model.rounds_done % self._settings.score_every == 0

        @functools.cache
        def task_for(held: int | None) -> Envelope:
            changed = model.plan.stages[held : model.stage_index + 1]
            work = Training(
                stage=model.stage.name,
                first_step=model.first_step,
                stage_steps=model.stage_steps,
                carried=None if held is None else tuple(name for name, _ in changed),
                base_sha256=base_sha256,
                proximal_weight=model.strategy.proximal_weight,
                seed=plan.seed,
                round=number,
                rounds=plan.rounds,
                update_bits=self._settings.update_bits,
            )
            task = Task(study=self._study.id, recipe=model.plan.recipe, score=score, work=work)
            return Envelope(task.encode(), flatten(carried_state(model.method, work.carried)))

        return lambda session: task_for(self._held_stages.get(session))

    def _await_updates(
        self, exchange: Exchange[CheckedUpdate], method: str, number: int, last_size: float | None
    ) -> dict[str, CheckedUpdate]:
        """A round ends with a quorum of updates, once all sites have answered or its deadline has passed."""
        deadline_s = time.monotonic() + self._settings.round_deadline_s
        self._open_round = (exchange, number, time.time() + self._settings.round_deadline_s)
        updates: dict[str, CheckedUpdate] = {}
        while True:
            updates |= exchange.collect()
            updates = {
                site: update for site, update in updates.items() if self._is_member(exchange.asked(site))
            }
            online, late = self._trainers(method), time.monotonic() > deadline_s
            needed = self._needed(method, exchange.spent)
            if not late or len(updates) < needed:  # whoever comes, or comes back, starts at once
                exchange.ask({site: online[site] for site in online.keys() - updates.keys()})
            if late or not exchange.awaited(online):
                self._drop_outliers(exchange, updates, last_size)
                if len(updates) >= needed:
                    exchange.close()
                    self._open_round = None
                    return updates
            self._count(len(updates) + len(exchange.awaited(online)) + self._quorum - needed)
            self._tend()

    def _needed(self, method: str, spent: set[str]) -> int:
        """Updates for a round. A study goes on without sites whose privacy budget is spent, even if all are."""
        if spent and not any(self._trains(site, method) for site in self._roster.names("enrolled") - spent):
            return 0
        return max(1, self._quorum - len(spent))

    def _drop_outliers(
        self, exchange: Exchange[CheckedUpdate], updates: dict[str, CheckedUpdate], last_size: float | None
    ) -> None:
        usual = usual_size(plain_sizes(updates.values()), last_size)
        for site, update in list(updates.items()):
            if update.size > self._settings.max_norm_ratio * update.usual(usual) > 0:
                exchange.fault(site, f"sent a change whose norm is {update.size / usual:.3g} times the usual")
                del updates[site]

    def _tend(self, wait_s: float = _TICK_S) -> None:
        """Wait for news, note who is online, and give the finished models to those who lack them."""
        self._publish()
        self._link.changed.wait(wait_s)
        self._link.changed.clear()
        online = {session.site: session for session in self._link.sessions() if self._is_member(session)}
        for site in sorted(online.keys() ^ self._online.keys()):
            log.info("%s is %s.", site, "online" if site in online else "offline")
        self._online = online
        self.deliveries.tend(self._online_for)

    def _is_member(self, session: Session) -> bool:
        return self._roster.site_with(session.key) == session.site

    def _takes(self, site: str, method: str) -> bool:
        return method in self._site_methods.get(site, (method,))

    def _online_for(self, method: str) -> dict[str, Session]:
        return {site: session for site, session in self._online.items() if self._takes(site, method)}

    def _trains(self, site: str, method: str) -> bool:
        return self._takes(site, method) and site not in self._evaluate_only

    def _trainers(self, method: str) -> dict[str, Session]:
        return {site: session for site, session in self._online.items() if self._trains(site, method)}

    def _count(self, sites: int) -> bool:
        """Whether this many sites make a quorum. Logs each change in the number that is lacking."""
        lacking = max(0, self._quorum - sites)
        if lacking and lacking != self._lacking:
            log.info("Waiting for sites: a round needs %d and has %d.", self._quorum, sites)
        self._lacking = lacking
        return not lacking

    def _publish(self) -> None:
        exchange, number, deadline_s = self._open_round or (None, None, None)
        activity = Activity(
            training=self._gathered and not self._lacking,
            online=tuple(sorted(self._online)),
            round=number,
            awaited=tuple(sorted(exchange.awaited(self._online))) if exchange else (),
            faults=exchange.faults if exchange else {},
            deadline_s=deadline_s,
        )
        if activity != self._activity:
            with suppress(OSError):  # a stale status must not end a study; the next tick tries again
                activity.write(self._server.activity)
                self._activity = activity

    def _resume(self, name: str) -> GlobalModel:
        plan = self._study.plan
        begun = bool(self._history.rounds(name)) or is_present(self._folder.checkpoint)
        model = GlobalModel(plan, name, first_model(self._folder, plan, name, begun))
        event = model.restore(self._folder.checkpoint)
        logged = len(self._history.rounds(name))
        if event and logged == event.step:  # the server stopped between the checkpoint and the history
            when_space_allows(lambda: self._history.add(event), self._folder.history)
        elif logged != model.rounds_done:
            raise InputError(
                f"The history in {self._folder.path} has {logged} rounds of {name}, but its checkpoint has "
                f"{model.rounds_done}. Restore the folder, or begin another study with --new."
            )
        if event:
            log.info("Resuming %s after round %d of %d.", name, model.rounds_done, model.plan.rounds)
        return model

    def _finish(self, model: GlobalModel) -> None:
        name = model.recipe.method
        initial = first_model(self._folder, self._study.plan, name, begun=True)
        provenance = {
            "study": self._study.id,
            "preset": model.recipe.preset,
            "training": model.plan.recipe["training"],
            "rounds": model.rounds_done,
            "strategy": self._study.plan.strategy,
            "sites": len(self._history.trainers(name)),
            "initial_model": initial and stated_id(initial),
        }
        if credits := initial and load_model(initial).provenance.get("credits"):
            provenance["credits"] = credits
        rounds = self._history.rounds(name)
        clear = {site for event in rounds for site in event.sites if site not in event.privacy}
        if spent := {
            site: one for event in rounds for site, one in event.privacy.items() if site not in clear
        }:
            provenance["privacy"] = [one.model_dump() for one in spent.values()]  # of each site that had it
        if not provenance["sites"]:
            log.warning("No site had any privacy budget left for %s, so it is as it began.", name)
        path = self._folder.model(name)
        when_space_allows(lambda: save_model(path, model.method, provenance), path)
        self._folder.checkpoint.unlink()
        log.info("The final %s is %s", name, path)
        self.deliveries.offer(name)


def _listed(sites: Iterable[str]) -> str:
    return ", ".join(sorted(sites))
