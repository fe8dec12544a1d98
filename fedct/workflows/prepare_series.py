"""One series, with its real or simulated twin, made ready for training or for scoring."""

import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import islice, tee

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
from fedct.dicom.masks import Mask
from fedct.dicom.series import Series
from fedct.workflows.cached_series import CachedSeries
from fedct.workflows.find_pairs import Source
from fedct.workflows.simulate import as_cone_beam, scanner_of

_EXACT_OVERLAP = 0.7  # learning pixel by pixel needs a closer match than registering does
_PART_SLICES = 32

Parts = Iterator[TrainingSeries]


@dataclass(frozen=True)
class HeldOut:
    """Some slices of a series that never trains, with their neighbours."""

    patient: str
    protocol: Protocol  # of the degraded slices
    spacing_mm: tuple[float, float]
    scored: tuple[int, ...]  # indices into what `load` gives
    stored: CachedSeries  # with the degraded slices in the place of the noise

    def load(self) -> tuple[Volume, Hu]:
        """The degraded slices, and their reference."""
        series = self.stored.load()
        return Volume(series.noise_hu.numpy(), self.spacing_mm, series.adjoins), series.reference_hu.numpy()


@dataclass(frozen=True)
class LowDoseSeries:
    dose_fraction: float
    device: torch.device = field(repr=False)
    scoring_run = 5  # a scored slice with two neighbours on each side

    def __str__(self) -> str:
        return f"at {100 * self.dose_fraction:.3g}% dose"

    def simulated_protocol(self, normal: Protocol) -> Protocol:
        return normal.at_dose(self.dose_fraction)

    def for_training(self, source: Source, chosen: list[int], dtype: torch.dtype = torch.float16) -> Parts:
        dose_fraction, adjoins = source.dose_fraction or self.dose_fraction, _adjoins(source, chosen)
        if source.low:
            for part, (reference_hu, low_hu) in _in_parts(_slices(source, chosen), adjoins):
                reference_hu = reference_hu.masked_fill(low_hu.isnan(), torch.nan)
                stored = _stored(dtype, reference_hu, (low_hu - reference_hu).nan_to_num(0))
                yield TrainingSeries(*stored, part, dose_fraction, floor_of(low_hu), False)
            return
        scanner, rng = scanner_of(source.normal, 0, self.device)
        slices_hu, again = tee(hu for (hu,) in _slices(source, chosen))
        noises_hu = (noise.cpu() for noise in missing_noise(again, adjoins, scanner, dose_fraction, rng))
        for part, both_hu in _in_parts(zip(slices_hu, noises_hu, strict=True), adjoins):
            yield TrainingSeries(*_stored(dtype, *both_hu), part, dose_fraction, scanner.floor_hu, True)

    def for_scoring(self, source: Source, chosen: list[int]) -> Parts:
        for one in self.for_training(source, chosen, torch.float32):
            yield replace(one, noise_hu=with_noise(one.reference_hu, one.noise_hu, one.floor_hu))


@dataclass(frozen=True)
class ConeBeamSeries:
    seed: int  # picks the scanner on which held-out patients are scored
    device: torch.device = field(repr=False)
    scoring_run = 1

    def __str__(self) -> str:
        return "as cone-beam scans"

    def simulated_protocol(self, normal: Protocol) -> Protocol:
        return replace(normal, cone_beam=True)

    def for_training(self, source: Source, chosen: list[int]) -> Parts:
        """A simulated series keeps only its streaks and noise. The sampler draws new shading for each use."""
        pixel_mm, mask = source.normal.spacing_mm[0], Mask(source.normal)
        first_hu = source.normal.read(source.indices[chosen[0]])
        rng = torch.Generator(self.device).manual_seed(zlib.crc32(first_hu.tobytes()))

        def with_error(index: int, hu: Tensor, cbct_hu: Tensor | None = None) -> tuple[Tensor, Tensor]:
            if cbct_hu is not None and overlap(cbct_hu, hu, pixel_mm) >= _EXACT_OVERLAP:
                error_hu = cbct_hu - hu
            else:
                error_hu = streaks_and_noise(hu.to(self.device), pixel_mm, ConeBeam.draw(1, rng), rng).cpu()
                error_hu = error_hu if cbct_hu is None else error_hu + _shading_hu(cbct_hu, hu, pixel_mm)
            seen_hu = hu if cbct_hu is None else _seen(hu, cbct_hu, mask, source.indices[index])
            return seen_hu, error_hu.nan_to_num(0)

        slices = (with_error(index, *hu) for index, hu in zip(chosen, _slices(source, chosen), strict=True))
        for part, both_hu in _in_parts(slices, _adjoins(source, chosen)):
            yield TrainingSeries(
                *_stored(torch.float16, *both_hu), part, 1.0, AIR_HU, not source.low, pixel_mm
            )

    def for_scoring(self, source: Source, chosen: list[int]) -> Parts:
        indices, mask = [source.indices[index] for index in chosen], Mask(source.normal)
        slices: Iterable[tuple[Tensor, ...]] = _slices(source, chosen)
        if not source.low:
            simulated = map(torch.from_numpy, as_cone_beam(source.normal, indices, self.seed, self.device))
            slices = ((hu, cbct_hu) for (hu,), cbct_hu in zip(slices, simulated, strict=True))
        slices = (
            (_seen(hu, cbct_hu, mask, index), cbct_hu)
            for index, (hu, cbct_hu) in zip(indices, slices, strict=True)
        )
        for part, (reference_hu, cbct_hu) in _in_parts(slices, _adjoins(source, chosen)):
            yield TrainingSeries(reference_hu, cbct_hu, part, 1.0, AIR_HU, not source.low)


def scoring_slices(count: int, scored: int, run: int) -> tuple[list[int], tuple[int, ...]]:
    """Which of `count` slices to prepare, and which of those to score."""
    chosen = spread_runs(count, scored, run)
    return chosen, tuple(spread_runs(len(chosen), scored, 1))


def _slices(source: Source, chosen: list[int]) -> Iterator[tuple[Tensor, ...]]:
    """Each chosen slice, with its twin if it has one."""
    sides: list[tuple[Series, tuple[int, ...]]] = [(source.normal, source.indices)]
    sides += [(source.low, source.low_indices)] if source.low else []
    for index in chosen:
        yield tuple(torch.from_numpy(series.read(indices[index])) for series, indices in sides)


def _adjoins(source: Source, chosen: list[int]) -> tuple[bool, ...]:
    return source.normal.adjoining([source.indices[index] for index in chosen])


def _in_parts(
    slices: Iterable[tuple[Tensor, ...]], adjoins: tuple[bool, ...]
) -> Iterator[tuple[tuple[bool, ...], list[Tensor]]]:
    remaining = iter(slices)
    for start in range(0, len(adjoins), _PART_SLICES):
        sides = zip(*islice(remaining, _PART_SLICES), strict=True)
        yield adjoins[start : start + _PART_SLICES], [torch.stack(side) for side in sides]


def _shading_hu(cbct_hu: Tensor, ct_hu: Tensor, pixel_mm: float) -> Tensor:
    """A real scan's shading alone. Where organs have moved, the plain difference would teach a model to invent them."""
    cbct_hu, ct_hu = (hu.nan_to_num(AIR_HU)[None, None] for hu in (cbct_hu, ct_hu))
    inside = field_of_view(cbct_hu)
    field_hu = fit_to_pair(cbct_hu, ct_hu, inside, inside, pixel_mm).field_hu(cbct_hu, inside)
    return ((ct_hu - field_hu * (ct_hu > BODY_HU)).maximum(ct_hu.clamp(max=AIR_HU)) - ct_hu)[0, 0]


def _seen(reference_hu: Tensor, cbct_hu: Tensor, mask: Mask, index: int) -> Tensor:
    """What the cone-beam scan did not see, or a mask leaves out, can be neither learnt nor scored."""
    reference_hu = torch.from_numpy(mask.apply(reference_hu.numpy(), index))
    return reference_hu.masked_fill(cbct_hu.isnan() | ~field_of_view(cbct_hu), torch.nan)


def _stored(dtype: torch.dtype, *images_hu: Tensor) -> tuple[Tensor, Tensor]:
    limit_hu = torch.finfo(torch.float16).max
    first_hu, second_hu = (hu.clamp(-limit_hu, limit_hu).to(dtype) for hu in images_hu)
    return first_hu, second_hu
