"""What the pixels say about two series on one grid."""

import torch
from torch import Tensor

from fedct.core.pairing import same_anatomy, slice_noise_hu
from fedct.core.registration import same_outline
from fedct.core.volume import spread_runs
from fedct.dicom.series import Series, UnusableImage

Matches = list[tuple[int, int]]


def noise_dose(low: Series, normal: Series, matches: Matches, vouched: bool) -> float | None:
    """The dose of `low` relative to `normal`, by their noise. None unless they differ by noise alone."""
    doses = []
    for low_hu, normal_hu in _samples(low, normal, matches, 3):
        if not vouched and not same_anatomy(low_hu, normal_hu, normal.spacing_mm[0]):
            return None
        low_noise_hu, normal_noise_hu = slice_noise_hu(low_hu, normal_hu), slice_noise_hu(normal_hu)
        if low_noise_hu is None or normal_noise_hu is None:
            # With no flat tissue, the steps between pixels still tell which is the noisier.
            low_noise_hu, normal_noise_hu = (float(hu.diff().abs().nanmedian()) for hu in (low_hu, normal_hu))
        doses.append((normal_noise_hu / low_noise_hu) ** 2 if low_noise_hu else 1.0)
    return sum(doses) / len(doses) if doses else None


def is_registered(cbct: Series, ct: Series, matches: Matches) -> bool:
    return any(same_outline(*pair) for pair in _samples(cbct, ct, matches, 1))


def _samples(a: Series, b: Series, matches: Matches, count: int) -> list[tuple[Tensor, Tensor]]:
    """Evenly spread pairs of slices. One that is damaged gives way to the next, and is reported when it is loaded."""
    samples, error = [], None
    for start in spread_runs(len(matches), runs=count, length=1):
        for i, j in (matches[start:] + matches[:start])[:4]:
            try:
                samples.append((torch.from_numpy(a.read(i)), torch.from_numpy(b.read(j))))
                break
            except UnusableImage as caught:
                error = caught
    if error and not samples:
        raise error
    return samples
