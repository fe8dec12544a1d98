"""One series, with its real or simulated twin, made ready for training or for scoring."""

import zlib
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from fedct.core.hounsfield import AIR_HU, BODY_HU
from fedct.core.hu_correction import fit_to_pair
from fedct.core.imaging import field_of_view
from fedct.core.physics.cone_beam import ConeBeam, streaks_and_noise
from fedct.core.physics.low_dose import floor_of, missing_noise, with_noise
from fedct.core.protocol import Protocol
from fedct.core.registration import overlap
from fedct.core.slices import TrainingSeries
from fedct.core.volume import Hu, Volume, spread_runs
from fedct.workflows.find_pairs import Source
from fedct.workflows.simulate import as_cone_beam, scanner_of

_EXACT_OVERLAP = 0.7  # learning pixel by pixel needs a closer match than registering does
_SCORING_RUN = 5  # a scored slice with two neighbours on each side


@dataclass(frozen=True)
class HeldOut:
    """Some slices of a series that never trains, with their neighbours."""

    patient: str
    protocol: Protocol  # of the degraded slices
    degraded: Volume
    reference_hu: Hu
    scored: tuple[int, ...]  # indices into both


@dataclass(frozen=True)
class LowDoseSeries:
    dose_fraction: float
    device: torch.device

    def __str__(self) -> str:
        return f"at {100 * self.dose_fraction:.3g}% dose"

    def for_training(
        self, source: Source, chosen: list[int], dtype: torch.dtype = torch.float16
    ) -> TrainingSeries:
        normal, low_hu = _read(source, chosen)
        reference_hu = torch.from_numpy(normal.hu)
        if low_hu is None:
            scanner, rng = scanner_of(source.normal, 0, self.device)
            noises_hu = missing_noise(reference_hu, normal.adjoins, scanner, self.dose_fraction, rng)
            noise_hu, floor_hu = torch.stack([noise.cpu() for noise in noises_hu]), scanner.floor_hu
        else:
            reference_hu = reference_hu.masked_fill(low_hu.isnan(), torch.nan)
            noise_hu, floor_hu = (low_hu - reference_hu).nan_to_num(0), floor_of(low_hu)
        return TrainingSeries(
            *(_stored(reference_hu, dtype), _stored(noise_hu, dtype), normal.adjoins),
            *(source.dose_fraction or self.dose_fraction, floor_hu, low_hu is None),
        )

    def for_scoring(self, source: Source, scored: int) -> HeldOut:
        chosen = spread_runs(len(source.indices), scored, _SCORING_RUN)
        one = self.for_training(source, chosen, torch.float32)
        degraded_hu = with_noise(one.reference_hu, one.noise_hu, one.floor_hu).numpy()
        return HeldOut(
            source.normal.patient,
            source.low.protocol if source.low else source.normal.protocol.at_dose(self.dose_fraction),
            Volume(degraded_hu, source.normal.spacing_mm, one.adjoins),
            one.reference_hu.numpy(),
            tuple(spread_runs(len(chosen), scored, 1)),
        )


@dataclass(frozen=True)
class ConeBeamSeries:
    seed: int  # picks the scanner on which held-out patients are scored
    device: torch.device

    def __str__(self) -> str:
        return "as cone-beam scans"

    def for_training(self, source: Source, chosen: list[int]) -> TrainingSeries:
        """A simulated series keeps only its streaks and noise. The sampler draws new shading for each use."""
        normal, cbct_hu = _read(source, chosen)
        reference_hu, pixel_mm = torch.from_numpy(normal.hu), normal.spacing_mm[0]
        rng = torch.Generator(self.device).manual_seed(zlib.crc32(normal.hu[0].tobytes()))

        def error_of(index: int) -> Tensor:
            hu = reference_hu[index]
            if cbct_hu is not None and overlap(cbct_hu[index], hu, pixel_mm) >= _EXACT_OVERLAP:
                return cbct_hu[index] - hu
            fine_hu = streaks_and_noise(hu.to(self.device), pixel_mm, ConeBeam.draw(1, rng), rng).cpu()
            return fine_hu if cbct_hu is None else fine_hu + _shading_hu(cbct_hu[index], hu, pixel_mm)

        error_hu = torch.stack([error_of(index) for index in range(len(chosen))]).nan_to_num(0)
        if cbct_hu is not None:
            reference_hu = _within_field(reference_hu, cbct_hu)
        stored = (_stored(reference_hu, torch.float16), _stored(error_hu, torch.float16))
        return TrainingSeries(*stored, normal.adjoins, 1.0, AIR_HU, cbct_hu is None, pixel_mm)

    def for_scoring(self, source: Source, scored: int) -> HeldOut:
        chosen = spread_runs(len(source.indices), scored, 1)
        normal, cbct_hu = _read(source, chosen)
        if cbct_hu is None:
            indices = [source.indices[index] for index in chosen]
            cbct_hu = torch.from_numpy(
                np.stack(list(as_cone_beam(source.normal, indices, self.seed, self.device)))
            )
        return HeldOut(
            source.normal.patient,
            source.low.protocol if source.low else replace(source.normal.protocol, cone_beam=True),
            replace(normal, hu=cbct_hu.numpy()),
            _within_field(torch.from_numpy(normal.hu), cbct_hu).numpy(),
            tuple(range(len(chosen))),
        )


def _read(source: Source, chosen: list[int]) -> tuple[Volume, Tensor | None]:
    normal = source.normal.volume([source.indices[index] for index in chosen])
    if source.low is None:
        return normal, None
    return normal, torch.from_numpy(source.low.volume([source.low_indices[index] for index in chosen]).hu)


def _shading_hu(cbct_hu: Tensor, ct_hu: Tensor, pixel_mm: float) -> Tensor:
    """A real scan's shading alone. Where organs have moved, the plain difference would teach a model to invent them."""
    cbct_hu, ct_hu = (hu.nan_to_num(AIR_HU)[None, None] for hu in (cbct_hu, ct_hu))
    inside = field_of_view(cbct_hu)
    field_hu = fit_to_pair(cbct_hu, ct_hu, inside, inside, pixel_mm).field_hu(cbct_hu, inside)
    return ((ct_hu - field_hu * (ct_hu > BODY_HU)).maximum(ct_hu.clamp(max=AIR_HU)) - ct_hu)[0, 0]


def _within_field(reference_hu: Tensor, cbct_hu: Tensor) -> Tensor:
    """What the cone-beam scan did not see can be neither learnt nor scored."""
    return reference_hu.masked_fill(cbct_hu.isnan() | ~field_of_view(cbct_hu), torch.nan)


def _stored(hu: Tensor, dtype: torch.dtype) -> Tensor:
    limit_hu = torch.finfo(torch.float16).max
    return hu.clamp(-limit_hu, limit_hu).to(dtype)
