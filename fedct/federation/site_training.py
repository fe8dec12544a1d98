"""Train one round at a site, once: the update and the optimiser's state are on disk before anything is sent."""

import copy
import hashlib
import json
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from fedct.config import Recipe
from fedct.core.methods.method import Method, Stage
from fedct.core.training import Trainer, fitting_data
from fedct.errors import InputError
from fedct.federation.messages import Hex, Privacy, Task, Training
from fedct.federation.records import Record
from fedct.federation.site_privacy import PrivateRounds, StudyPrivacy
from fedct.federation.update_checks import within_reach
from fedct.federation.weights import flatten, raw_bytes
from fedct.presence import is_present
from fedct.progress import Progress, tracked
from fedct.storage.atomic_write import when_space_allows, write_file
from fedct.storage.privacy_ledger import Charge
from fedct.workflows.site_data import SiteData
from fedct.workflows.team import current_team

if TYPE_CHECKING:
    from fedct.privacy.trainer import PrivateTrainer

log = logging.getLogger(__name__)

_CHANGE = "change"


class SavedRound(Record):
    """The metadata of the file. Its tensors are the update and the optimiser's state after it."""

    stage_sha256: Hex  # of the study, the recipe and the stage
    round_sha256: Hex  # of those, the steps and the weights that the round began with
    charge: Charge | None = None  # of a private round. Nothing in the file is used before the ledger has it


class StageTraining:
    """One stage of one study. It goes on from the saved round, if that belongs to the same stage."""

    def __init__(
        self,
        site: str,
        task: Task,
        work: Training,
        recipe: Recipe,
        method: Method,
        stage: Stage,
        data: SiteData,
        device: torch.device,
        path: Path,
        privacy: StudyPrivacy | None,
    ) -> None:
        self.stage, self._path, self._round_steps = stage, path, recipe.training.round_steps
        self._method_name, self._privacy = method.name, privacy
        self._schedule = recipe.training.for_stage(stage.name, work.stage_steps)
        # The recipe as it was sent, without the settings that a later release has added.
        facts: list[object] = [task.study, task.recipe, stage.name]
        # What was learnt without privacy, or from another cohort, must not pass for private.
        facts += [privacy.budget.settings.cohort, privacy.budget.settings.directions] if privacy else []
        self._stage_sha256 = hashlib.sha256(json.dumps(facts).encode()).hexdigest()
        self._private = privacy and PrivateRounds(privacy, recipe, method, stage, data, device)
        if self._private:
            self._trainer: Trainer | PrivateTrainer = self._private.trainer
        else:
            # Sites that shared a seed would all draw the same diffusion steps and doses.
            seed = int.from_bytes(hashlib.sha256(f"{work.seed} {site}".encode()).digest()[:7])
            self._trainer = self._plain = Trainer(method, stage, self._schedule, device, seed, current_team())
            with fitting_data(device):
                self._sampler = data.sampler(recipe.training, method.context_slices, device)
        self._last: tuple[SavedRound, Tensor] | None = None
        if is_present(path):
            self._restore()

    def change(self, work: Training, progress: Progress) -> tuple[Tensor, Privacy | None]:
        """The round's flat change to the stage's weights, and what the ledger holds now that it may leave.

        A round that is asked for again is neither trained nor charged again. Raises BudgetSpentError.
        """
        start, label = flatten(self.stage.parameters()), f"Round {work.round}/{work.rounds}"
        digest = hashlib.sha256(work.model_dump_json(exclude={"carried", "update_bits"}).encode())
        digest.update(raw_bytes(start))
        spent = self._pay()  # the last run may have ended between saving a round and paying for it
        if self._last and self._last[0].round_sha256 == digest.hexdigest():
            log.info("%s: it was trained before, so its stored update is sent.", label)
            return self._last[1], spent
        charge = self._privacy.quote(self._method_name, work.round) if self._privacy else None
        log.info("%s: training %s.", label, self._method_name)
        count = charge.steps if charge else self._round_steps
        loss = sum(tracked(self._losses(work, charge), label, count, progress)) / count
        change = flatten(self.stage.parameters()).sub_(start)
        if charge:
            change = within_reach(change, self.stage.parameters(), self._schedule.reach(work.first_step))
        change = change.bfloat16() if work.update_bits == 16 else change
        self._save(
            SavedRound(stage_sha256=self._stage_sha256, round_sha256=digest.hexdigest(), charge=charge),
            change,
        )
        spent = self._pay()
        cost = f"; epsilon is now {spent.epsilon:.3g}" if spent else ""
        log.info(
            "%s: trained %s for %d steps, mean loss %.4g%s.", label, self._method_name, count, loss, cost
        )
        return change, spent

    def _losses(self, work: Training, charge: Charge | None) -> Iterator[Any]:
        if self._private and charge:
            return self._private.run(work, charge)
        # A sampler over more data than memory remembers which part it holds. Each round begins with an unused one,
        # as it would after a restart.
        steps = range(work.first_step, work.first_step + self._round_steps)
        return self._plain.run(copy.copy(self._sampler), steps, work.proximal_weight)

    def _pay(self) -> Privacy | None:
        charge = self._last[0].charge if self._last else None
        return self._privacy.pay(charge) if self._privacy and charge else None

    def _save(self, saved: SavedRound, change: Tensor) -> None:
        tensors = {name: value.cpu().contiguous() for name, value in self._trainer.optimiser_state().items()}
        content = safetensors.torch.save(tensors | {_CHANGE: change}, {"fedct": saved.encode().decode()})
        when_space_allows(lambda: write_file(self._path, content, replace=True), self._path)
        self._last = (saved, change)

    def _restore(self) -> None:
        try:
            with safetensors.safe_open(self._path, "pt") as file:
                saved = SavedRound.decode((file.metadata() or {})["fedct"], self._path)
                if saved.stage_sha256 != self._stage_sha256:
                    return
                tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
            self._last = (saved, tensors.pop(_CHANGE).clone())
            self._trainer.load_optimiser_state(tensors)
        except torch.OutOfMemoryError:
            raise  # the file is sound, and must not be deleted
        except safetensors.SafetensorError, LookupError, ValueError, RuntimeError:
            raise InputError(
                f"{self._path} is damaged. Delete it, and the site's optimiser starts afresh."
            ) from None
