"""What a site does with a task. The data, the model and the optimiser stay warm from round to round."""

import hashlib
import logging
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fedct.config import Recipe, build_method
from fedct.core.methods.method import Method
from fedct.core.methods.registry import method_class
from fedct.core.protocol import Degradation
from fedct.errors import FedctError, InputError
from fedct.federation.envelope import Envelope
from fedct.federation.messages import Delivery, Failure, HeldOutScores, Reply, Task, Training, Update, Welcome
from fedct.federation.site_policy import DeclinedError, Shared, SitePolicy
from fedct.federation.site_privacy import StudyPrivacy
from fedct.federation.site_state import Completion, SiteState
from fedct.federation.site_training import StageTraining
from fedct.federation.weights import base_digest, carried_state, layout_digest, unflatten
from fedct.presence import is_present
from fedct.progress import Progress
from fedct.storage.atomic_write import when_space_allows, write_file
from fedct.storage.model_file import model_bytes
from fedct.workflows.privacy_budget import Budget, BudgetSpentError
from fedct.workflows.score_site import score_model
from fedct.workflows.site_data import SiteData

log = logging.getLogger(__name__)


class SiteWorker:
    def __init__(
        self,
        state: SiteState,
        policy: SitePolicy,
        load_data: Callable[[Degradation], SiteData],
        device: torch.device,
        progress: Progress,
    ) -> None:
        self._state, self._policy, self._load_data = state, policy, load_data
        self._device, self._progress = device, progress
        self._data: SiteData | None = None
        self._model: tuple[Any, Method] | None = None
        self._training: tuple[StageTraining, int] | None = None  # with the slices that it draws on
        self._privacy: StudyPrivacy | None = None
        self._said_spent = False
        self._awaited: set[str] | None = None  # the final models still to come, once the first has
        self.error: FedctError | None = None
        """Why the last task failed. The coordinator gets a code, and only the site's user gets this."""

    @property
    def done(self) -> bool:
        return self._awaited == set()

    def prepare(self, welcome: Welcome) -> None:
        """Read the data that the study needs next, before the site counts as online and a deadline runs."""
        privacy = self._policy.privacy_for(welcome.max_epsilon)
        data = self.data_for(method_class(self._policy.accepted(welcome.recipes)[0].method).degradation)
        if privacy:
            before, self._training = self._privacy, None
            if before and before.study != welcome.study and before.budget.spent(before.study).study_epsilon:
                raise InputError(
                    "The coordinator has begun another study. To spend privacy on it too, join again."
                )
            self._privacy = StudyPrivacy(self._state, self._policy, privacy, welcome)
            self._privacy.budget.enrol(data.training)
            if before is None:
                log.info("%s", self._privacy.describe(data.training))

    def reconnected(self) -> None:
        """The coordinator sends each new connection all of its final models."""
        self._awaited = None

    def data_for(self, degradation: Degradation) -> SiteData:
        """One kind is held at a time."""
        if self._data is None or self._data.degradation != degradation:
            self._data = None
            self._data = self._load_data(degradation)
            self._policy.require_cohort(self._data.training_patients)
            if self._policy.privacy and not self._policy.evaluate_only:
                Budget(self._state.folder, self._policy.privacy).require_hope(self._data.training_patients)
            if reason := self._policy.withholds(
                "final_scores" if self._policy.evaluate_only else "round_scores",
                self._data.held_out_patients,
            ):
                log.warning("Held-out scores stay at this site: %s", reason)
        return self._data

    def handle(self, envelope: Envelope) -> Envelope:
        failure, change = Failure.UNUSABLE_TASK, None
        try:
            task = Task.decode(envelope.record, "The coordinator's task")
            recipe = self._policy.recipe(task.recipe)
            method = self._load(task, recipe, envelope)
            failure = Failure.FAILED
            self._state.completion.unlink(missing_ok=True)
            if isinstance(task.work, Training):
                self._policy.require_whole_round(task.work, recipe)
                scores = self._scores("round_scores", task, method)
                update, change = self._train(task, task.work, recipe, method)
                reply = Reply(update=update, scores=scores)
            else:
                self._keep(task, task.work, method)
                reply = Reply(scores=self._scores("final_scores", task, method))
        except BudgetSpentError as error:
            if not self._said_spent:
                log.warning(
                    "%s The study goes on without this site, which waits for the final models.", error
                )
            reply, change, self._said_spent = Reply(failure=Failure.BUDGET_SPENT), None, True
        except Exception as error:
            self.error = _for_the_site(error)
            if isinstance(error, DeclinedError):
                failure = Failure.DECLINED
            elif isinstance(error, MemoryError | torch.OutOfMemoryError):
                failure = Failure.OUT_OF_MEMORY
            reply, change = Reply(failure=failure), None
        return self._state.sent.reply(reply, change)

    def _load(self, task: Task, recipe: Recipe, envelope: Envelope) -> Method:
        """A final model is built apart, because it may arrive while another method trains."""
        key, training = (task.study, task.recipe), task.work if isinstance(task.work, Training) else None
        if training and self._model and self._model[0] == key:
            method = self._model[1]
        else:
            method = build_method(recipe.method, recipe.model)
            if training:
                self._model, self._training = (key, method), None
        try:
            carried = carried_state(method, training.carried if training else None)
            method.load_learned_state(method.learned_state() | unflatten(envelope.values, carried))
        except ValueError as error:
            raise InputError(f"The coordinator sent {error}. Check that both run the same fedct.") from None
        return method

    def _train(self, task: Task, work: Training, recipe: Recipe, method: Method) -> tuple[Update, Tensor]:
        stage = next((stage for stage in method.stages() if stage.name == work.stage), None)
        if stage is None:
            raise InputError(
                f"{method.name} has no stage {work.stage!r:.80} here. Install the coordinator's fedct."
            )
        if base_digest(method, stage) != work.base_sha256:
            raise InputError(f"The frozen weights of {method.name} here differ from the coordinator's")
        assert bool(self._privacy) == bool(self._policy.privacy), "prepare comes first"
        if self._training is None or self._training[0].stage.name != stage.name:
            log.info("Next, %s trains its stage %s.", method.name, stage)
            self._training, data, site = None, self.data_for(method.degradation), self._state.folder.name
            if self._privacy:
                self._privacy.budget.enrol(data.training)
            self._training = (
                StageTraining(
                    site,
                    task,
                    work,
                    recipe,
                    method,
                    stage,
                    data,
                    self._device,
                    self._state.last_round,
                    self._privacy,
                ),
                data.training_slices,
            )
        training, slices = self._training
        change, spent = training.change(work, self._progress)
        update = Update(
            study=task.study,
            round=work.round,
            layout_sha256=layout_digest(stage.parameters()),
            training_slices=self._policy.shared_count(slices),
            privacy=spent,
        )
        return update, change

    def _scores(self, kind: Shared, task: Task, method: Method) -> HeldOutScores | None:
        """The site's log shows them either way; the policy decides whether they leave."""
        # Under privacy, crafted weights could make scoring fail for one held-out patient, and so find them.
        if not task.score or self._policy.privacy:
            return None
        if scores := score_model(method, self.data_for(method.degradation).held_out, self._device):
            log.info("Held-out PSNR: %.2f dB, input %.2f dB.", scores.restored.psnr, scores.input.psnr)
        return self._policy.shared_scores(kind, scores)

    def _keep(self, task: Task, work: Delivery, method: Method) -> None:
        path, content = self._state.folder.model(method.name), model_bytes(method, work.provenance)
        untrained = work.provenance.get("sites") == 0
        if untrained:
            log.warning(
                "No site trained %s in this study, so it replaces no model that this site has.", method.name
            )
        if not is_present(path) or (not untrained and (earlier := path.read_bytes()) != content):
            if is_present(path):
                kept = path.parent / "earlier" / f"{hashlib.sha256(earlier).hexdigest()[:12]}-{path.name}"
                when_space_allows(lambda: write_file(kept, earlier, replace=True), kept)
                log.info("The model that this site had is now %s", kept)
            when_space_allows(lambda: write_file(path, content, replace=True), path)
        log.info("The final %s is %s", method.name, path)
        self._awaited = (self._awaited or set(work.methods) & set(self._policy.methods)) - {method.name}
        if self.done:
            self._state.last_round.unlink(missing_ok=True)
            completion = self._state.completion
            when_space_allows(lambda: Completion(study=task.study).write(completion), completion)


def _for_the_site(error: Exception) -> FedctError:
    if not isinstance(error, FedctError | OSError):
        log.error("The task failed.", exc_info=error)
    return FedctError(
        f"{str(error).rstrip('.') or type(error).__name__}. The coordinator gets only an error code. "
        "Run 'fedct client join' again once this is put right."
    )
