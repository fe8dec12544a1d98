"""Adapt a model to one site: a gain and an offset for each channel, fitted on the site's own patients."""

import copy
import logging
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

log = logging.getLogger(__name__)

DEFAULT_STEPS = 300
LEAST_GAIN_DB = 0.05
_LEARNING_RATE = 0.005
_JUDGING_SHARE = 1 / 3
_MOST_JUDGES = 12


@dataclass(frozen=True)
class Personalised:
    method: Method
    numbers: int  # that were fitted
    gain_db: Estimate  # over the model that it began as, on patients that it was not fitted on

    @property
    def helps(self) -> bool:
        """Two patients give an interval so wide that it says nothing."""
        gain = self.gain_db
        return gain.mean >= LEAST_GAIN_DB and (gain.n < 3 or gain.mean > (gain.margin or 0))


def personalise(
    method: Method,
    site: SiteData,
    training: TrainingSettings,
    device: torch.device,
    steps: int = DEFAULT_STEPS,
    progress: Progress = silent,
) -> Personalised:
    """Some of the training patients judge it, so that the held-out ones can still score it without bias."""
    if site.training_patients < 2:
        raise InputError(
            f"{site.training_patients} patient(s) train here, but personalising takes one to fit on and another to "
            "judge by. Add patients, or calibrate from one slice."
        )
    share = min(_JUDGING_SHARE, _MOST_JUDGES / site.training_patients)
    site = site.holding_out(split_patients(list(site.training), share).held_out)
    own = copy.deepcopy(method).to(device, memory_format=torch.channels_last).requires_grad_(False)  # type: ignore[call-overload]
    adapter, sampler = Adapter(own, own.stages()[-1]), site.sampler(training, own.context_slices, device)
    precision = fastest_precision(device, training=True) if own.calls_its_layers else torch.float32
    own.train()
    for _ in tracked(
        _fit(adapter, sampler, training.batch_size, steps, precision, device),
        "Personalising",
        steps,
        progress,
    ):
        pass
    after, before = (patient_scores(site.held_out, Restorer(one, device)) for one in (own, method))
    return Personalised(own, adapter.size, gain_db(after, before))


def _fit(
    adapter: Adapter,
    sampler: Sampler,
    batch_size: int,
    steps: int,
    precision: torch.dtype,
    device: torch.device,
) -> Iterator[None]:
    change, rng = torch.zeros(adapter.size, device=device), torch.Generator(device).manual_seed(0)
    adam = torch.optim.Adam([change], betas=(0.9, 0.99))
    for step in range(steps):
        batch = sampler.draw(batch_size, rng)
        with computing_in(precision, device):
            change.grad = adapter.slice_gradients(batch, rng)[0].mean(0)
        adam.param_groups[0]["lr"] = _LEARNING_RATE * min((step + 1) / 10, 1 - step / steps)
        adam.step()
        adapter.apply(change)
        change.zero_()
        yield
