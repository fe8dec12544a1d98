"""The final models: handing them to the sites, and noting how they score there."""

import logging
from collections.abc import Callable, Collection, Mapping
from functools import partial

from fedct.federation.envelope import Envelope
from fedct.federation.exchange import Exchange
from fedct.federation.history import History
from fedct.federation.messages import Comparison, Delivery, HeldOutScores, Refusal, Report, Task
from fedct.federation.server_folder import StudyFolder
from fedct.federation.study import Study
from fedct.federation.superlink import Session, SuperLink
from fedct.federation.update_checks import plain_scores
from fedct.federation.weights import flatten
from fedct.storage.atomic_write import when_space_allows
from fedct.storage.model_file import load_model

log = logging.getLogger(__name__)


class Deliveries:
    def __init__(self, folder: StudyFolder, study: Study, link: SuperLink, history: History) -> None:
        self._folder, self._study, self._link, self._history = folder, study, link, history
        self._exchanges: dict[str, Exchange[HeldOutScores | None]] = {}
        self._methods_by_model_id: dict[str, str] = {}
        self.largest_bytes = 0  # of the final models' weights
        for name in study.plan.methods:
            if folder.model(name).exists():
                self.offer(name)

    @property
    def methods(self) -> Collection[str]:
        """Those that have finished."""
        return self._exchanges.keys()

    def offer(self, name: str) -> None:
        plan, model = self._study.plan, load_model(self._folder.model(name))
        work = Delivery(provenance=model.provenance, methods=tuple(plan.methods))
        recipe, values = plan.methods[name].recipe, flatten(model.method.learned_state())
        tasks = {
            score: Envelope(
                Task(study=self._study.id, recipe=recipe, score=score, work=work).encode(), values
            )
            for score in (False, True)
        }

        def task_for(session: Session) -> Envelope:
            """While another method trains, a site that comes back is spared preparing data to score this again."""
            return tasks[
                len(self.methods) == len(plan.methods) or session.site not in self._history.holders(name)
            ]

        self._exchanges[name] = Exchange(self._link, task_for, lambda _, reply, __: plain_scores(reply))
        self._methods_by_model_id[model.id] = name
        self.largest_bytes = max(self.largest_bytes, values.nbytes)

    def tend(self, online_for: Callable[[str], Mapping[str, Session]]) -> None:
        """Note the receipts that have come, and give each model to the connections that lack it."""
        for method, exchange in self._exchanges.items():
            for site, scores in exchange.collect():
                when_space_allows(partial(self._note, method, site, scores), self._folder.history)
                quality = f"{scores.restored.psnr:.2f} dB, input {scores.input.psnr:.2f}" if scores else None
                log.info("%s holds the final %s (%s).", site, method, quality or "it sent no scores")
            exchange.ask(online_for(method))

    def under_way(self, online: Mapping[str, Session]) -> bool:
        return any(exchange.awaited(online) for exchange in self._exchanges.values())

    def method_of(self, model_id: str) -> str:
        if model_id not in self._methods_by_model_id:
            raise Refusal("unknown_model")
        return self._methods_by_model_id[model_id]

    def take_comparison(self, site: str, comparison: Comparison) -> None:
        method = self.method_of(comparison.model_id)
        others = self._history.trainers(method) - {site}
        if not (comparison.scores.keys() >= {"input", "federated"} and comparison.visitors.keys() <= others):
            raise Refusal("malformed")
        self._history.add_comparison(method, self._study.plan.methods[method].rounds, site, comparison)
        log.info("%s has compared the models of %s. See 'fedct compare'.", site, method)

    def take_report(self, site: str, report: Report) -> None:
        method = self.method_of(report.model_id)
        if report.scores.calibrated is None:
            raise Refusal("malformed")
        self._note(method, site, report.scores)
        log.info("%s reports %.2f dB for its calibrated %s.", site, report.scores.calibrated.psnr, method)

    def _note(self, method: str, site: str, scores: HeldOutScores | None) -> None:
        self._history.add_scores(method, self._study.plan.methods[method].rounds, site, scores)
