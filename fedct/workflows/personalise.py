"""Adapt a model to one site: a gain and an offset for each channel, fitted on the site's own patients."""

import copy
import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from fedct.core.hardware import computing_in, fastest_precision
from fedct.core.inference import Restorer
from fedct.core.methods.method import Method
from fedct.core.slices import Sampler
from fedct.core.training import TrainingSettings
from fedct.errors import InputError
from fedct.metrics.intervals import Estimate
from fedct.privacy.adapter import Adapter
from fedct.progress import Progress, silent, tracked
from fedct.workflows.score_site import gain_db, patient_scores
from fedct.workflows.site_data import SiteData
from fedct.workflows.split import split_patients

DEFAULT_STEPS = 300
LEAST_GAIN_DB = 0.05
FEWEST_PATIENTS = 6  # with fewer, a gain on those who judge says little about the next patient
_LEARNING_RATE = 0.003
_FEWEST_JUDGES, _MOST_JUDGES = 3, 12


@dataclass(frozen=True)
class Personalised:
    method: Method
    numbers: int  # that were fitted
    gain_db: Estimate  # over the model that it began as, on patients that it was not fitted on

    @property
    def helps(self) -> bool:
        return self.gain_db.mean >= max(LEAST_GAIN_DB, self.gain_db.margin or math.inf)


def personalise(
    method: Method,
    site: SiteData,
    training: TrainingSettings,
    device: torch.device,
    steps: int = DEFAULT_STEPS,
    progress: Progress = silent,
) -> Personalised:
    """Some of the training patients judge it, so that the held-out ones can still score it without bias."""
    if (patients := site.training_patients) < FEWEST_PATIENTS:
        raise InputError(
            f"{patients} patient(s) train here, but it takes {FEWEST_PATIENTS} to personalise a model and to tell "
            "whether that helps. Add patients, or calibrate from one slice."
        )
    judges = min(max(_FEWEST_JUDGES, patients // 3), _MOST_JUDGES)
    site = site.holding_out(split_patients(list(site.training), judges / patients).held_out)
    own = copy.deepcopy(method).to(device, memory_format=torch.channels_last).requires_grad_(False)  # type: ignore[call-overload]
    adapter, sampler = Adapter(own, own.stages()[-1]), site.sampler(training, own.context_slices, device)
    for _ in tracked(_fit(own, adapter, sampler, training, steps, device), "Personalising", steps, progress):
        pass
    after, before = (patient_scores(site.held_out, Restorer(one, device)) for one in (own, method))
    return Personalised(own, adapter.size, gain_db(after, before))


def _fit(
    method: Method,
    adapter: Adapter,
    sampler: Sampler,
    training: TrainingSettings,
    steps: int,
    device: torch.device,
) -> Iterator[None]:
    precision = fastest_precision(device, training=True) if method.calls_its_layers else torch.float32
    method.train()
    change, rng = torch.zeros(adapter.size, device=device), torch.Generator(device).manual_seed(0)
    adam = torch.optim.Adam([change], betas=(0.9, 0.99))
    for step in range(steps):
        batch = sampler.draw(training.batch_size, rng)
        with computing_in(precision, device):
            change.grad = adapter.slice_gradients(batch, rng)[0].mean(0)
        adam.param_groups[0]["lr"] = _LEARNING_RATE * min((step + 1) / 10, 1 - step / steps)
        adam.step()
        adapter.apply(change)
        change.zero_()
        yield
