"""A stack of slices, read on demand."""

import hashlib
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from statistics import median, median_low

import numpy as np

from fedct.core.protocol import Protocol
from fedct.core.volume import Hu, Volume
from fedct.dicom.elements import Unusable
from fedct.dicom.header import VOLUME, Grid, Header
from fedct.dicom.patients import is_named, key_for
from fedct.dicom.read_pixels import read_stored
from fedct.dicom.stacks import adjoining, positions_mm
from fedct.dicom.volume_file import describe_volume
from fedct.dicom.volume_names import sure_case
from fedct.errors import InputError


class UnusableImage(InputError):
    def __init__(self, path: Path, reason: str) -> None:
        super().__init__(f"Cannot use {path}: {reason}.")
        self.path, self.reason = path, reason


@contextmanager
def refusing(path: Path) -> Iterator[None]:
    """Turn the reason why a file is unusable into an error that names it."""
    try:
        yield
    except Unusable as reason:
        raise UnusableImage(path, str(reason)) from None


@dataclass(frozen=True, eq=False)
class Series:
    """Headers only. Pixels are read on demand, so memory does not grow with a DICOM series."""

    uid: str  # unique among those found: further stacks of one DICOM series get a suffix
    patient: str  # opaque and stable; equal for all series of one patient
    headers: tuple[Header, ...] = field(repr=False)  # in order along the slice normal

    def __len__(self) -> int:
        return len(self.headers)

    @property
    def grid(self) -> Grid:
        return self.headers[0].shared.grid

    @property
    def shape(self) -> tuple[int, int]:
        return self.grid.shape

    @property
    def spacing_mm(self) -> tuple[float, float]:
        """Between rows, between columns."""
        return self.grid.spacing_mm

    @property
    def frame_of_reference(self) -> str:
        return self.headers[0].shared.frame_of_reference

    @property
    def denoised(self) -> bool:
        """Whether it is a restoration that fedct wrote."""
        return self.headers[0].shared.restored

    @property
    def is_volume(self) -> bool:
        """Whether it comes from a NIfTI or MetaImage file."""
        return self.headers[0].shared.storage.syntax == VOLUME

    @property
    def place(self) -> Path:
        """How a message names it: the file that holds it, or else the folder of its first slice."""
        first = self.headers[0]
        return first.path if first.file == self.headers[-1].file else first.path.parent

    @property
    def sure_patient(self) -> str:
        """`patient` joins people in doubt, and this key parts them: for what may be applied to one person alone."""
        shared = self.headers[0].shared
        if self.is_volume:
            return key_for("volume", sure_case(self.place))
        return (
            self.patient
            if is_named(shared.identity)
            else key_for("study", shared.identity.study_uid or self.uid)
        )

    @property
    def mark(self) -> str:
        """The same wherever the series is moved, and whoever it is said to belong to."""
        if not self.is_volume:
            return key_for(self.headers[0].shared.series_uid)
        with refusing(self.place), describe_volume(self.headers[0].file).data.open("rb") as file:
            file.seek(file.seek(0, os.SEEK_END) // 2)
            return key_for(file.read(2**20).hex())

    @cached_property
    def paths(self) -> tuple[Path, ...]:
        return tuple(header.path for header in self.headers)

    @cached_property
    def positions_mm(self) -> tuple[float, ...]:
        """Along the slice normal, ascending."""
        return tuple(positions_mm(self.headers))

    @cached_property
    def adjoins(self) -> tuple[bool, ...]:
        """As in Volume."""
        return adjoining(self.headers)

    @cached_property
    def protocol(self) -> Protocol:
        exposures_mas = [header.exposure_mas for header in self.headers if header.exposure_mas]
        thicknesses_mm = [mm for header in self.headers if (mm := header.shared.protocol.thickness_mm)]
        return replace(
            self.headers[0].shared.protocol,
            # Rounded, so that an exporter's 3.26999999 is the same protocol as 3.27.
            thickness_mm=round(median_low(thicknesses_mm), 4) if thicknesses_mm else None,
            exposure_mas=median(exposures_mas) if exposures_mas else None,
        )

    @cached_property
    def fingerprint(self) -> str:
        """Changes with any of its files, and with what a manifest says of their values."""
        files = [(header.stamp, header.frame, header.instance_uid) for header in self.headers]
        return hashlib.sha256(repr((self.uid, self.headers[0].shared.coding, files)).encode()).hexdigest()[
            :32
        ]

    def read(self, index: int) -> Hu:
        """One slice, (rows, columns), NaN where padded."""
        header = self.headers[index]
        with refusing(header.path):
            return header.shared.coding.to_hu(read_stored(header))

    def volume(self, indices: Sequence[int] | None = None) -> Volume:
        """All slices, or those given; two of them adjoin only if they do in the whole series."""
        every = range(len(self))
        chosen = every if indices is None else [every[index] for index in indices]
        hu = np.empty((len(chosen), *self.shape), np.float32)
        for row, index in enumerate(chosen):
            hu[row] = self.read(index)
        return Volume(hu, self.spacing_mm, self.adjoining(chosen))

    def adjoining(self, indices: Sequence[int]) -> tuple[bool, ...]:
        return tuple(now == before + 1 and self.adjoins[now] for before, now in pairwise((-2, *indices)))
