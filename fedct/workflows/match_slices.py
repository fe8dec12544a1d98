"""Finds each image's reference, by patient and position."""

from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from fedct.core.volume import Hu
from fedct.dicom.manifest import NAMED
from fedct.dicom.pair_series import matching_slices
from fedct.dicom.read_series import find_series
from fedct.dicom.series import Series
from fedct.dicom.write_series import study_uid_for
from fedct.errors import InputError
from fedct.progress import Progress


class Slice(NamedTuple):
    series: Series
    number: int

    @property
    def path(self) -> Path:
        return self.series.paths[self.number]

    @property
    def frame(self) -> int | None:
        """From 0, in a file that can hold several slices."""
        return self.series.headers[self.number].frame

    def read(self) -> Hu:
        return self.series.read(self.number)


def match_slices(images: Path, reference: Path, progress: Progress) -> list[tuple[Slice, Slice]]:
    """Each slice needs exactly one partner, except that a single file picks its own from a folder."""
    scored, references = find_series(images, progress).series, find_series(reference, progress).series
    # A SynthRAD case holds its CBCT beside its CT.
    with_ct = {one.patient for one in references if one.is_volume and not one.protocol.cone_beam}
    references = [one for one in references if not (one.protocol.cone_beam and one.patient in with_ct)]
    pairs = _pair(scored, references)
    if images.is_dir():
        _require_all_used(references, pairs, images)
    return pairs


def _pair(scored: list[Series], references: list[Series]) -> list[tuple[Slice, Slice]]:
    by_patient, by_case = defaultdict(list), defaultdict(list)
    for series in references:
        by_patient[series.patient].append(series)
        # A result that lies outside a manifest's folder has lost the name that it gave.
        renamed = series.headers[0].shared.identity.patient_id.startswith(NAMED)
        for case in {_case(series), series.frame_of_reference * renamed} - {""}:
            by_case[case].append(series)
    pairs = []
    claimed: dict[Slice, Slice] = {}
    for series in scored:
        own = by_patient[series.patient] or by_case[_case(series)] or by_case[series.frame_of_reference]
        if not own and len(scored) == len(references) == 1 and (series.is_volume or references[0].is_volume):
            own = references  # a volume names no patient
        for number, partner in enumerate(_partners(series, own)):
            image = Slice(series, number)
            if (rival := claimed.setdefault(partner, image)) != image:
                raise InputError(
                    f"{rival.path} and {image.path} both match the reference {partner.path}. "
                    "Score one version of a scan at a time."
                )
            pairs.append((image, partner))
    return pairs


def _case(series: Series) -> str:
    """For a volume, and the DICOM that fedct made of one: the same name in another folder is the same case."""
    identity = series.headers[0].shared.identity
    from_volume = series.is_volume or identity.study_uid == study_uid_for(identity.patient_id)
    return identity.name if from_volume else ""


def _partners(series: Series, own_patient: list[Series]) -> list[Slice]:
    """The reference slice for each of a series' slices."""
    if not own_patient:
        raise InputError(
            f"The reference holds no image of the patient in {series.paths[0]}. "
            "Both sets must hold the same patients, with the same Patient ID."
        )
    matches: list[list[Slice]] = [[] for _ in series.paths]
    for candidate in own_patient:
        for number, partner in matching_slices(series, candidate):
            matches[number].append(Slice(candidate, partner))
    partners = []
    for number, found in enumerate(matches):
        if not found:
            raise InputError(
                f"{series.paths[number]} has no reference slice on its grid at "
                f"{series.positions_mm[number]:g} mm. Its series has {_extent(series)}; the reference has "
                f"{' and '.join(map(_extent, own_patient[:3]))}. Name two versions of the same slices."
            )
        # Two visits can share table positions by chance, but not a frame of reference.
        best = [one for one in found if one.series.frame_of_reference == series.frame_of_reference] or found
        if len(best) > 1:
            raise InputError(
                f"Both {best[0].path} and {best[1].path} could be the reference for {series.paths[number]}. "
                "Name a reference that holds one version of each scan."
            )
        partners += best
    return partners


def _require_all_used(references: list[Series], pairs: list[tuple[Slice, Slice]], images: Path) -> None:
    """A score over a part of a set would pass for a score over all of it."""
    used = {partner for _, partner in pairs}
    every = (Slice(series, number) for series in references for number in range(len(series)))
    if unused := [one.path for one in every if one not in used]:
        raise InputError(
            f"{images} has no image for {len(unused)} of the reference's {len(unused) + len(used)} slices, "
            f"such as {unused[0]}. Both sets must hold the same slices."
        )


def _extent(series: Series) -> str:
    (rows, columns), (row_mm, column_mm) = series.shape, series.spacing_mm
    x_mm, y_mm, z_mm = series.headers[0].corner_mm
    return (
        f"{len(series)} slice{'s' * (len(series) > 1)} ({rows} x {columns} pixels "
        f"of {row_mm:g} x {column_mm:g} mm, from {x_mm:g}, {y_mm:g}, {z_mm:g} mm)"
    )
