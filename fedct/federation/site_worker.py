"""What a site does with a task. The data, the model and the optimiser stay warm from round to round."""

import hashlib
import logging
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from fedct.config import Recipe, build_method, parse_settings
from fedct.core.methods.method import Degradation, Method
from fedct.core.slices import Sampler
from fedct.core.training import Trainer
from fedct.errors import FedctError, InputError
from fedct.federation.envelope import Envelope
from fedct.federation.messages import Delivery, Failure, HeldOutScores, Quality, Reply, Task, Training
from fedct.federation.site_state import Completion, SiteSettings, SiteState
from fedct.federation.weights import base_digest, carried_state, flatten, unflatten
from fedct.metrics.scores import Scores
from fedct.progress import Progress, tracked
from fedct.storage.atomic_write import write_file
from fedct.storage.model_file import model_bytes
from fedct.workflows.score_site import score_model
from fedct.workflows.site_data import SiteData

log = logging.getLogger(__name__)


class SiteWorker:
    def __init__(
        self,
        state: SiteState,
        settings: SiteSettings,
        data: SiteData,
        load_data: Callable[[Degradation], SiteData],
        device: torch.device,
        progress: Progress,
    ) -> None:
        self._state, self._settings, self._data, self._load_data = state, settings, data, load_data
        self._device, self._progress = device, progress
        self._model: tuple[Any, Recipe, Method] | None = None
        self._training: tuple[str, Trainer, Sampler] | None = None
        self._training_slices = data.training_slices
        self._awaited: set[str] | None = None  # the final models still to come, once the first has
        self._shares_scores = self._may_share()
        self.error: FedctError | None = None
        """Why the last task failed. The coordinator gets a code, and only the site's user gets this."""

    @property
    def done(self) -> bool:
        return self._awaited == set()

    def reconnected(self) -> None:
        """The coordinator sends each new connection all of its final models."""
        self._awaited = None

    def handle(self, envelope: Envelope) -> Envelope:
        failure, values = Failure.UNUSABLE_TASK, None
        try:
            task = Task.decode(envelope.record, "The coordinator's task")
            recipe, method = self._load(task, envelope)
            failure = Failure.FAILED
            self._state.completion.unlink(missing_ok=True)
            if isinstance(task.work, Training):
                scores = self._score(method) if task.score else None
                values = self._train(task.work, recipe, method)
                reply = Reply(training_slices=self._training_slices, scores=scores)
            else:
                self._keep(task, task.work, method)
                reply = Reply(scores=self._score(method))
        except Exception as error:
            self.error = _for_the_site(error)
            out_of_memory = isinstance(error, MemoryError | torch.OutOfMemoryError)
            reply, values = Reply(failure=Failure.OUT_OF_MEMORY if out_of_memory else failure), None
        answer = Envelope(reply.encode(), values)
        kind = "error" if reply.failure else "receipt" if values is None else "update"
        self._state.log_departure(kind, reply.model_dump(mode="json", exclude_none=True), answer)
        return answer

    def _load(self, task: Task, envelope: Envelope) -> tuple[Recipe, Method]:
        """A final model is built apart, because it may arrive while another method trains."""
        key, carried = (
            (task.study, task.recipe),
            task.work.carried if isinstance(task.work, Training) else None,
        )
        if isinstance(task.work, Training) and self._model and self._model[0] == key:
            _, recipe, method = self._model
        else:
            recipe = parse_settings(Recipe, task.recipe, "The coordinator's recipe")
            method = build_method(recipe.method, recipe.model)
            if isinstance(task.work, Training):
                self._model, self._training = (key, recipe, method), None
        try:
            method.load_learned_state(
                method.learned_state() | unflatten(envelope.values, carried_state(method, carried))
            )
        except ValueError as error:
            raise InputError(f"The coordinator sent {error}. Check that both run the same fedct.") from None
        return recipe, method

    def _data_for(self, method: Method) -> SiteData:
        if self._data.degradation != method.degradation:
            self._data = self._load_data(method.degradation)
            self._shares_scores = self._may_share()
        return self._data

    def _may_share(self) -> bool:
        return self._settings.may_share(len({one.patient for one in self._data.held_out}), "Held-out scores")

    def _train(self, work: Training, recipe: Recipe, method: Method) -> NDArray[np.float32]:
        stage = next((stage for stage in method.stages() if stage.name == work.stage), None)
        if stage is None:
            raise InputError(
                f"{method.name} has no stage {work.stage!r} here. Install the coordinator's fedct."
            )
        if base_digest(method, stage) != work.base_sha256:
            raise InputError(f"The frozen weights of {method.name} here differ from the coordinator's")
        if self._training is None or self._training[0] != stage.name:
            log.info("Next, %s trains its stage %s.", method.name, stage)
            # Sites that shared a seed would all draw the same diffusion steps and doses.
            seed = int.from_bytes(
                hashlib.sha256(f"{work.seed} {self._state.folder.name}".encode()).digest()[:7]
            )
            self._training = (
                stage.name,
                Trainer(
                    method, stage, recipe.training.for_stage(stage.name, work.stage_steps), self._device, seed
                ),
                self._data_for(method).sampler(recipe.training, method.context_slices, self._device),
            )
            self._training_slices = self._data.training_slices
        _, trainer, sampler = self._training
        steps = range(work.first_step, work.first_step + recipe.training.round_steps)
        label = f"Round {work.round}/{work.rounds}"
        losses = tracked(trainer.run(sampler, steps, work.proximal_weight), label, len(steps), self._progress)
        loss = sum(losses) / len(steps)
        log.info("%s: trained %s for %d steps, mean loss %.4g.", label, method.name, len(steps), loss)
        return flatten(stage.parameters())

    def _score(self, method: Method) -> HeldOutScores | None:
        scores = score_model(method, self._data_for(method).held_out, self._device)
        if scores is None:
            return None
        log.info("Held-out PSNR: %.2f dB, input %.2f dB.", scores.restored.psnr, scores.input.psnr)
        if not self._shares_scores:
            return None
        return HeldOutScores(
            patients=scores.patients,
            window_hu=scores.window_hu,
            input=quality(scores.input),
            restored=quality(scores.restored),
        )

    def _keep(self, task: Task, work: Delivery, method: Method) -> None:
        path, content = self._state.folder.model(method.name), model_bytes(method, work.provenance)
        if not path.exists() or (earlier := path.read_bytes()) != content:
            if path.exists():
                kept = path.parent / "earlier" / f"{hashlib.sha256(earlier).hexdigest()[:12]}-{path.name}"
                write_file(kept, earlier, replace=True)
                log.info("The model that this site had is now %s", kept)
            write_file(path, content, replace=True)
        log.info("The final %s is %s", method.name, path)
        self._awaited = (self._awaited or set(work.methods)) - {method.name}
        if self.done:
            Completion(study=task.study).write(self._state.completion)


def quality(scores: Scores) -> Quality:
    return Quality(psnr=scores.psnr, ssim=scores.ssim, rmse=scores.rmse)


def _for_the_site(error: Exception) -> FedctError:
    if not isinstance(error, FedctError | OSError):
        log.error("The task failed.", exc_info=error)
    return FedctError(
        f"{str(error).rstrip('.') or type(error).__name__}. The coordinator gets only an error code. "
        "Run 'fedct client join' again once this is put right."
    )
