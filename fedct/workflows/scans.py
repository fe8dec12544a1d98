"""Matched slices, grouped by patient and scan, and the region of them that is scored."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from fedct.core.hounsfield import BODY_HU
from fedct.core.volume import Hu
from fedct.dicom.masks import Mask
from fedct.dicom.series import Series
from fedct.errors import InputError
from fedct.workflows.match_slices import Slice

Pair = tuple[Slice, Slice]
"""An image and its reference."""


@dataclass(frozen=True)
class Scan:
    """A reference series with its images. Pixels are read on demand."""

    reference: Series
    pairs: list[Pair]
    body: bool

    @cached_property
    def mask(self) -> Mask:
        return Mask(self.reference)

    def inside(self, image_hu: Hu, reference_hu: Hu, number: int) -> NDArray[np.bool_]:
        """The mask beside the reference, or else the body."""
        if self.mask.path:
            return ~np.isnan(self.mask.apply(np.zeros_like(reference_hu), number))
        return ~np.isnan(in_body(reference_hu, image_hu))

    def scored_slices(self, pairs: Iterable[Pair]) -> Iterator[tuple[Hu, Hu]]:
        """Image and reference, with padding outside the region."""
        for image, partner in pairs:
            image_hu, reference_hu = image.read(), partner.read()
            if self.body:
                inside = self.inside(image_hu, reference_hu, partner.number)
                reference_hu = np.where(inside, reference_hu, np.float32(np.nan))
            if not np.isnan(image_hu + reference_hu).all():  # an empty slice would score as perfect
                yield image_hu, reference_hu


def scans_by_patient(pairs: Iterable[Pair], body: bool) -> list[list[Scan]]:
    """In the order of the references' paths, so that a patient has one number whatever is scored."""
    by_reference, by_patient = defaultdict(list), defaultdict(list)
    # Slices keep their file's order, on which SynthRAD's halving depends.
    for pair in sorted(pairs, key=lambda pair: (pair[1].frame or 0, pair[1].number)):
        by_reference[pair[1].series].append(pair)
    for reference in sorted(by_reference, key=lambda series: min(series.paths)):
        by_patient[reference.patient].append(Scan(reference, by_reference[reference], body))
    return list(by_patient.values())


def region_name(scans: list[Scan]) -> str:
    if not scans[0].body:
        return "padding left out"
    places = {bool(scan.mask.path): scan.reference.place for scan in scans}
    if len(places) > 1:
        raise InputError(
            f"{places[True]} has a mask beside it and {places[False]} has none, and scores of different "
            "regions cannot be averaged. Give every reference a mask, or score the two kinds apart."
        )
    return "inside the mask" if True in places else "inside the body"


def in_body(reference_hu: Hu, image_hu: Hu) -> Hu:
    """The reference, as padding outside its body and outside the image's field of view."""
    import torch  # plain scores do without its slow import

    from fedct.core.imaging import field_of_view

    inside = field_of_view(torch.from_numpy(image_hu)).numpy() & (reference_hu > BODY_HU)
    return np.where(inside, reference_hu, np.nan)
