"""The round loop: gather the sites, train each method, and deliver the final models."""

import functools
import logging
import time
from collections.abc import Iterable
from dataclasses import dataclass

from fedct.errors import InputError
from fedct.federation.envelope import Envelope
from fedct.federation.exchange import Exchange
from fedct.federation.global_model import GlobalModel
from fedct.federation.history import History
from fedct.federation.messages import Delivery, HeldOutScores, Refusal, Reply, Report, Task, Training
from fedct.federation.roster import RosterFile
from fedct.federation.server_folder import ServerFolder, StudyFolder
from fedct.federation.strategy import Weights
from fedct.federation.study import Activity, Event, Study, mean_figures
from fedct.federation.study_settings import StudySettings
from fedct.federation.superlink import Session, SuperLink
from fedct.federation.weights import base_digest, carried_state, flatten, unflatten
from fedct.storage.model_file import load_model, save_model

log = logging.getLogger(__name__)

_TICK_S = 1  # how soon a deadline, a lost heartbeat or a revocation is noticed


@dataclass(frozen=True)
class _Update:
    weights: Weights
    share: int
    scores: HeldOutScores | None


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
        self._quorum, self._lacking, self._gathered = settings.min_sites or 1, 0, False
        self._activity: Activity | None = None
        self._deliveries: dict[str, Exchange[HeldOutScores | None]] = {}
        self._held_stages: dict[Session, int] = {}  # the last stage that each connection trained
        self._methods_by_model_id: dict[str, str] = {}
        for name in study.plan.methods:
            if folder.model(name).exists():
                self._offer(name)

    def train(self) -> None:
        """Run the rounds that remain, saving each method's model as it finishes."""
        rounds_before = 0
        for name, method_plan in self._study.plan.methods.items():
            if name not in self._deliveries:
                model, self._held_stages = self._resume(name), {}
                while model.rounds_done < method_plan.rounds:
                    self._gather()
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
                now_s = time.monotonic()
                busy = any(delivery.awaited(self._online) for delivery in self._deliveries.values())
                holders = set.intersection(*map(self._history.holders, self._deliveries))
                missing = self._roster.names("enrolled") - holders
                if now_s > deadline_s or (not busy and (not missing or now_s > give_up_s)):
                    break
            self._tend()
        if missing:
            log.warning("Not delivered to %s. Start the server again to serve them.", _listed(missing))

    def take_report(self, site: str, report: Report) -> None:
        if (method := self._methods_by_model_id.get(report.model_id)) is None:
            raise Refusal("unknown_model")
        if report.scores.calibrated is None:
            raise Refusal("malformed")
        self._history.add_scores(method, self._study.plan.methods[method].rounds, site, report.scores)
        log.info("%s reports %.2f dB for its calibrated %s.", site, report.scores.calibrated.psnr, method)

    def _gather(self) -> None:
        """Wait for a quorum. Without `min_sites`, the first round also waits a while for all invited."""
        self._tend(0)
        while not self._count(len(self._online)):
            self._tend()
        if not self._gathered and self._settings.min_sites is None:
            give_up_s, said = time.monotonic() + self._settings.gather_s, set[str]()
            while time.monotonic() < give_up_s:
                if not (missing := self._roster.names("enrolled", "invited") - self._online.keys()):
                    break
                if said != (said := missing):
                    log.info(
                        "Waiting up to %.0f s for %s. A site that comes later joins the next round.",
                        give_up_s - time.monotonic(),
                        _listed(missing),
                    )
                self._tend()
        self._gathered = True

    def _run_round(self, model: GlobalModel, number: int) -> None:
        plan, stage, step = self._study.plan, model.stage, model.rounds_done
        parameters = stage.parameters()
        started_s = time.monotonic()

        def accept(reply: Reply, envelope: Envelope) -> _Update:
            if reply.training_slices is None:
                raise ValueError("an update without its count of slices")
            return _Update(unflatten(envelope.values, parameters), reply.training_slices, _plain(reply))

        score, index = step % self._settings.score_every == 0, model.stage_index
        base_sha256 = base_digest(model.method, stage)

        @functools.cache
        def task_for(held: int | None) -> Envelope:
            """A site that has trained in an earlier round gets only the stages that have changed since."""
            carried = None if held is None else tuple(name for name, _ in model.plan.stages[held : index + 1])
            work = Training(
                stage=stage.name,
                first_step=model.first_step,
                stage_steps=model.stage_steps,
                carried=carried,
                base_sha256=base_sha256,
                proximal_weight=model.strategy.proximal_weight,
                seed=plan.seed,
                round=number,
                rounds=plan.rounds,
            )
            task = Task(study=self._study.id, recipe=model.plan.recipe, score=score, work=work)
            return Envelope(task.encode(), flatten(carried_state(model.method, carried)))

        if model.first_step == 0:
            log.info("Next, %s trains its stage %s.", model.recipe.method, stage)
        exchange = Exchange(self._link, lambda session: task_for(self._held_stages.get(session)), accept)
        updates = self._await_updates(exchange)
        sites = sorted(updates)  # a fixed order makes the sum repeatable
        self._held_stages |= {exchange.asked(site): index for site in sites}
        model.advance([(updates[site].weights, updates[site].share) for site in sites])
        event = Event(
            kind="round",
            time_s=time.time(),
            method=model.recipe.method,
            step=step,
            scores={site: scores for site in sites if (scores := updates[site].scores)},
            sites=tuple(sites),
            faults=exchange.faults,
            duration_s=time.monotonic() - started_s,
        )
        model.save(self._folder.checkpoint, event)
        self._history.add(event)
        means = mean_figures(event.scores.values())
        quality = f"; it began at {means['psnr']:.2f} dB (input {means['input_psnr']:.2f})" if means else ""
        log.info(
            "Round %d/%d: %s in %.1f s%s.", number, plan.rounds, _listed(sites), event.duration_s, quality
        )

    def _await_updates(self, exchange: Exchange[_Update]) -> dict[str, _Update]:
        """A round ends with a quorum of updates, once all sites have answered or its deadline has passed."""
        deadline_s = time.monotonic() + self._settings.round_deadline_s
        members = set(self._online)
        updates: dict[str, _Update] = {}
        while True:
            updates |= exchange.collect()
            updates = {site: updates[site] for site in updates.keys() & self._roster.names("enrolled")}
            late = time.monotonic() > deadline_s
            if len(updates) + (0 if late else len(exchange.awaited(self._online))) < self._quorum:
                members |= self._online.keys()  # otherwise a newcomer waits for the next round
            due = (members & self._online.keys()) - updates.keys()
            exchange.ask({site: self._online[site] for site in due})
            awaited = exchange.awaited(self._online)
            if len(updates) >= self._quorum and (late or not awaited):
                exchange.close()
                return updates
            self._count(len(updates) + len(awaited))
            self._tend()

    def _tend(self, wait_s: float = _TICK_S) -> None:
        """Wait for news, note who is online, and give the finished models to those who lack them."""
        self._publish()
        self._link.changed.wait(wait_s)
        self._link.changed.clear()
        online = {s.site: s for s in self._link.sessions() if self._roster.site_with(s.key) == s.site}
        for site in sorted(online.keys() ^ self._online.keys()):
            log.info("%s is %s.", site, "online" if site in online else "offline")
        self._online = online
        for method, delivery in self._deliveries.items():
            for site, scores in delivery.collect():
                self._history.add_scores(method, self._study.plan.methods[method].rounds, site, scores)
                quality = f"{scores.restored.psnr:.2f} dB, input {scores.input.psnr:.2f}" if scores else None
                log.info("%s holds the final %s (%s).", site, method, quality or "it sent no scores")
            delivery.ask(online)

    def _count(self, sites: int) -> bool:
        """Whether this many sites make a quorum. Logs each change in the number that is lacking."""
        lacking = max(0, self._quorum - sites)
        if lacking and lacking != self._lacking:
            log.info("Waiting for sites: a round needs %d and has %d.", self._quorum, sites)
        self._lacking = lacking
        return not lacking

    def _publish(self) -> None:
        activity = Activity(training=self._gathered and not self._lacking, online=tuple(sorted(self._online)))
        if activity != self._activity:
            activity.write(self._server.activity)
            self._activity = activity

    def _resume(self, name: str) -> GlobalModel:
        model = GlobalModel(self._study.plan, name)
        event = model.restore(self._folder.checkpoint)
        logged = len(self._history.rounds(name))
        if event and logged == event.step:
            self._history.add(event)  # the server stopped between the checkpoint and the history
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
        provenance = {
            "study": self._study.id,
            "preset": model.recipe.preset,
            "training": model.plan.recipe["training"],
            "rounds": model.rounds_done,
            "strategy": self._study.plan.strategy,
            "sites": len({site for event in self._history.rounds(name) for site in event.sites}),
        }
        save_model(self._folder.model(name), model.method, provenance)
        self._folder.checkpoint.unlink()
        log.info("The final %s is %s", name, self._folder.model(name))
        self._offer(name)

    def _offer(self, name: str) -> None:
        plan, model = self._study.plan, load_model(self._folder.model(name))
        work = Delivery(provenance=model.provenance, methods=tuple(plan.methods))
        task = Task(study=self._study.id, recipe=plan.methods[name].recipe, score=True, work=work)
        envelope = Envelope(task.encode(), flatten(model.method.learned_state()))
        self._deliveries[name] = Exchange(self._link, lambda _: envelope, lambda reply, _: _plain(reply))
        self._methods_by_model_id[model.id] = name


def _plain(reply: Reply) -> HeldOutScores | None:
    if reply.scores and reply.scores.calibrated:
        raise ValueError("calibrated scores where none belong")
    return reply.scores


def _listed(sites: Iterable[str]) -> str:
    return ", ".join(sorted(sites))
