"""Train one round at a site, once: the update and the optimiser's state are on disk before anything is sent."""

import copy
import hashlib
import json
import logging
from dataclasses import asdict
from pathlib import Path

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from fedct.config import Recipe
from fedct.core.methods.method import Method, Stage
from fedct.core.training import Trainer
from fedct.errors import InputError
from fedct.federation.messages import Hex, Training
from fedct.federation.records import Record
from fedct.federation.weights import flatten, raw_bytes
from fedct.progress import Progress, tracked
from fedct.storage.atomic_write import when_space_allows, write_file
from fedct.workflows.site_data import SiteData

log = logging.getLogger(__name__)

_CHANGE = "change"


class SavedRound(Record):
    """The metadata of the file. Its tensors are the update and the optimiser's state after it."""

    stage_sha256: Hex  # of the study, the recipe and the stage
    round_sha256: Hex  # of those, the steps and the weights that the round began with


class StageTraining:
    """One stage of one study. It goes on from the saved round, if that belongs to the same stage."""

    def __init__(
        self,
        site: str,
        study: str,
        work: Training,
        recipe: Recipe,
        method: Method,
        stage: Stage,
        data: SiteData,
        device: torch.device,
        path: Path,
    ) -> None:
        self.stage, self._path, self._round_steps = stage, path, recipe.training.round_steps
        self._method_name = method.name
        self._stage_sha256 = hashlib.sha256(
            json.dumps([study, asdict(recipe), stage.name]).encode()
        ).hexdigest()
        # Sites that shared a seed would all draw the same diffusion steps and doses.
        seed = int.from_bytes(hashlib.sha256(f"{work.seed} {site}".encode()).digest()[:7])
        self._trainer = Trainer(
            method, stage, recipe.training.for_stage(stage.name, work.stage_steps), device, seed
        )
        self._sampler = data.sampler(recipe.training, method.context_slices, device)
        self._last: tuple[str, Tensor] | None = None
        if path.exists():
            self._restore()

    def change(self, work: Training, progress: Progress) -> Tensor:
        """The round's flat change to the stage's weights. A round that is asked for again is not trained again."""
        start, label = flatten(self.stage.parameters()), f"Round {work.round}/{work.rounds}"
        digest = hashlib.sha256(work.model_dump_json(exclude={"carried", "update_bits"}).encode())
        digest.update(raw_bytes(start))
        if self._last and self._last[0] == digest.hexdigest():
            log.info("%s: it was trained before, so its stored update is sent.", label)
            return self._last[1]
        log.info("%s: training %s.", label, self._method_name)
        steps = range(work.first_step, work.first_step + self._round_steps)
        # A sampler over more data than memory remembers which part it holds. Each round begins with an unused one,
        # as it would after a restart.
        losses = self._trainer.run(copy.copy(self._sampler), steps, work.proximal_weight)
        loss = sum(tracked(losses, label, len(steps), progress)) / len(steps)
        change = flatten(self.stage.parameters()).sub_(start)
        change = change.bfloat16() if work.update_bits == 16 else change
        self._save(digest.hexdigest(), change)
        log.info("%s: trained %s for %d steps, mean loss %.4g.", label, self._method_name, len(steps), loss)
        return change

    def _save(self, round_sha256: str, change: Tensor) -> None:
        tensors = {name: value.cpu().contiguous() for name, value in self._trainer.optimiser_state().items()}
        saved = SavedRound(stage_sha256=self._stage_sha256, round_sha256=round_sha256)
        content = safetensors.torch.save(tensors | {_CHANGE: change}, {"fedct": saved.encode().decode()})
        when_space_allows(lambda: write_file(self._path, content, replace=True), self._path)
        self._last = (round_sha256, change)

    def _restore(self) -> None:
        try:
            with safetensors.safe_open(self._path, "pt") as file:
                saved = SavedRound.decode((file.metadata() or {})["fedct"], self._path)
                if saved.stage_sha256 != self._stage_sha256:
                    return
                tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
            self._last = (saved.round_sha256, tensors.pop(_CHANGE).clone())
            self._trainer.load_optimiser_state(tensors)
        except (safetensors.SafetensorError, LookupError, ValueError, RuntimeError):
            raise InputError(
                f"{self._path} is damaged. Delete it, and the site's optimiser starts afresh."
            ) from None
