"""What is known of one slice without its pixels. A header exists only for an image that can be put in HU."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from fedct.core.protocol import Protocol
from fedct.dicom.elements import Stamp, Unusable
from fedct.dicom.pixel_coding import PixelCoding

MAX_SIDE_PX = 4096
MAX_FRAMES = 20_000
RESTORED_MARK = "FEDCT_RESTORED"
"""In Image Type, which outlives both an archive and de-identification."""
CONE_BEAM_MARK = "FEDCT_CBCT"
RESEARCH_LABEL = "RESEARCH ONLY"
VOLUME = "volume"
"""Stands for the transfer syntax of a NIfTI or MetaImage file."""


class Identity(NamedTuple):
    """Whatever ties a series to a person, in a form that ignores case and spacing."""

    patient_id: str
    name: str
    birth_date: str
    study_uid: str


@dataclass(frozen=True)
class Grid:
    shape: tuple[int, int]
    spacing_mm: tuple[float, float]  # between rows, between columns
    orientation: tuple[float, ...]  # direction cosines of a row, then of a column

    @property
    def normal(self) -> tuple[float, float, float]:
        a, b, c, d, e, f = self.orientation
        return b * f - c * e, c * d - a * f, a * e - b * d

    @property
    def plane(self) -> str:
        """The nearest of the three, so that a tilted gantry's slices are axial."""
        sizes = [abs(part) for part in self.normal]
        return ("sagittal", "coronal", "axial")[sizes.index(max(sizes))]

    def matches(self, other: Grid) -> bool:
        """Whether pixels coincide but for the rounding of decimal strings."""
        return self is other or (
            self.shape == other.shape
            and math.dist(self.spacing_mm, other.spacing_mm) <= 5e-4 * min(self.spacing_mm)
            and math.dist(self.orientation, other.orientation) <= 5e-4
        )


@dataclass(frozen=True)
class Storage:
    syntax: str
    bits_allocated: int
    bits_stored: int
    lossy: bool  # now or at any time before


@dataclass(frozen=True)
class Shared:
    """The part of a header that its neighbours usually have too."""

    series_uid: str
    frame_of_reference: str
    identity: Identity
    protocol: Protocol  # without the exposure, which varies by slice
    restored: bool
    grid: Grid
    coding: PixelCoding
    storage: Storage
    description: str
    from_fedct: bool = False  # of a volume: fedct wrote it, so it is in HU as it stands


class Header(NamedTuple):
    file: str  # not a Path: making one for each slice would take most of a second look at an export
    stamp: Stamp
    frame: int | None  # from 0, in a file that can hold several slices
    pixels_at: int | None  # where the file's pixels start, if they can be reached without inflating it
    instance_uid: str
    corner_mm: tuple[float, ...]  # the first pixel, in patient coordinates
    acquisition: str  # tells apart the passes of a series that covers a position twice
    exposure_mas: float | None
    shared: Shared

    @property
    def path(self) -> Path:
        return Path(self.file)


def require_sane_size(rows: int, columns: int, frames: int) -> None:
    if not (0 < rows <= MAX_SIDE_PX and 0 < columns <= MAX_SIDE_PX):
        raise Unusable(f"declares {rows} x {columns} pixels, and a side must be 1 to {MAX_SIDE_PX}")
    if not 0 < frames <= MAX_FRAMES:
        raise Unusable(f"declares {frames} slices, and one file may hold 1 to {MAX_FRAMES}")
