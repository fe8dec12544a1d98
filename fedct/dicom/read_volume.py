"""Presents a NIfTI or MetaImage volume as slices that lie as those of a DICOM series would."""

import hashlib
import os
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedct.core.protocol import Protocol
from fedct.dicom.elements import DAMAGED, Stamp, Unusable, decoding, stamp
from fedct.dicom.header import (
    CONE_BEAM_MARK,
    RESEARCH_LABEL,
    RESTORED_MARK,
    VOLUME,
    Grid,
    Header,
    Identity,
    Shared,
    Storage,
    require_sane_size,
)
from fedct.dicom.pixel_coding import PADDING_CEILING_HU, PixelCoding, Stored
from fedct.dicom.volume_file import VolumeFile, describe_volume, is_nifti, is_utf8, require_whole
from fedct.dicom.volume_names import is_cone_beam

HIGHEST_MINIMUM_HU = -20.0  # air, fat or noise takes every CT below this
# For slices across x, y and z: the patient's direction down a column and along a row, as scanners store them.
_USUAL_DIRECTIONS = np.array([[[0, 0, -1], [0, 1, 0]], [[0, 0, -1], [1, 0, 0]], [[0, 1, 0], [1, 0, 0]]])

Voxels = Any
"""On the file's three axes: an array, or nibabel's proxy for one, which reads the part that is indexed."""


@dataclass(frozen=True)
class Slicing:
    axes: tuple[int, ...]  # those of the file that count slices, rows and columns
    flipped: tuple[int, ...]  # which of the three run backwards

    @classmethod
    def of(cls, shape: tuple[int, ...], affine: NDArray[np.float64]) -> Slicing:
        """The plane of the scan has square pixels. Where several have, it is the axial one."""
        steps_mm = np.linalg.norm(affine[:3, :3], axis=0)
        directions = (affine[:3, :3] / steps_mm).T

        def likelihood(axis: int) -> tuple[bool, bool, bool, float]:
            a, b = (other for other in range(3) if other != axis)
            upright, square = (
                abs(directions[a] @ directions[b]) < 1e-3,
                abs(steps_mm[a] / steps_mm[b] - 1) < 1e-3,
            )
            return upright, shape[axis] == 1, square, abs(directions[axis, 2])

        across = max(range(3), key=likelihood)
        if not likelihood(across)[0]:
            raise Unusable("its axes are skewed in every plane")
        down, along = _USUAL_DIRECTIONS[np.abs(directions[across]).argmax()]
        rows, columns = sorted({0, 1, 2} - {across}, key=lambda axis: abs(directions[axis] @ along))
        backwards = (directions[rows] @ down < 0, directions[columns] @ along < 0)
        return cls((across, rows, columns), tuple(axis for axis in (1, 2) if backwards[axis - 1]))

    def view(self, voxels: NDArray[Any]) -> NDArray[Any]:
        """(slices, rows, columns), in the same memory."""
        return np.flip(voxels.transpose(self.axes), self.flipped)


def volume_stamp(file: str) -> Stamp:
    """It covers the file that holds the voxels, where that is another."""
    data = describe_volume(file).data if file.lower().endswith(".mhd") else file
    size, modified, changed = map(
        sum, zip(*(stamp(Path(name).stat()) for name in {file, str(data)}), strict=True)
    )
    return size, modified, changed


def read_volume_headers(file: str) -> list[Header]:
    """Whose it is depends on the other volumes, so the identity stays empty. Raises Unusable, and OSError."""
    now, volume = volume_stamp(file), describe_volume(file)
    slicing = Slicing.of(volume.shape, volume.affine)
    count, rows, columns = sizes = [volume.shape[axis] for axis in slicing.axes]
    require_sane_size(rows, columns, count)
    steps_mm, corner_mm = volume.affine[:3, slicing.axes].T.copy(), volume.affine[:3, 3].copy()
    for axis in slicing.flipped:
        corner_mm += (sizes[axis] - 1) * steps_mm[axis]
        steps_mm[axis] *= -1
    thickness_mm, row_mm, column_mm = np.linalg.norm(steps_mm, axis=1).tolist()
    shared = Shared(
        series_uid=f"2.25.{int.from_bytes(hashlib.sha256(os.fsencode(Path(file).absolute())).digest()[:16])}",
        frame_of_reference="",
        identity=Identity("", "", "", ""),
        protocol=Protocol(
            thickness_mm=thickness_mm, cone_beam=CONE_BEAM_MARK in volume.note or is_cone_beam(Path(file))
        ),
        restored=RESTORED_MARK in volume.note,
        grid=Grid(
            (rows, columns),
            (row_mm, column_mm),
            (*(steps_mm[2] / column_mm + 0.0).tolist(), *(steps_mm[1] / row_mm + 0.0).tolist()),
        ),
        coding=PixelCoding(*volume.rescale, signed=True),
        storage=Storage(VOLUME, 0, 0, lossy=False),
        description=Path(file).name,
        from_fedct=RESEARCH_LABEL in volume.note,
    )
    corners_mm = (corner_mm + np.arange(count)[:, None] * steps_mm[0]).tolist()
    return [Header(file, now, n, None, "", tuple(mm), "", None, shared) for n, mm in enumerate(corners_mm)]


def read_volume_slice(header: Header, *, in_hu: bool = True) -> Stored:
    voxels, slicing, lowest = _open(header.file, header.stamp)
    coding, frame = header.shared.coding, header.frame or 0
    if in_hu and not coding.slope * lowest + coding.intercept <= HIGHEST_MINIMUM_HU:
        raise Unusable(
            f"not in HU: nothing in it is below {HIGHEST_MINIMUM_HU:g}, as air and fat are. "
            "If its values are shifted, give their offset in the manifest"
        )
    slab = tuple(slice(frame, frame + 1) if axis == slicing.axes[0] else slice(None) for axis in range(3))
    try:  # not `decoding`, whose filter of warnings is unsafe while two threads read slices
        return slicing.view(voxels[slab])[0]
    except ValueError:
        raise Unusable(DAMAGED) from None


@lru_cache(maxsize=3)  # a scan, its reference and their mask
def _open(file: str, stamp: Stamp) -> tuple[Voxels, Slicing, float]:
    """A volume that has been checked throughout, and its lowest value but for padding."""
    volume = describe_volume(file)
    slicing = Slicing.of(volume.shape, volume.affine)
    with decoding():
        require_whole(volume)
        voxels = _nifti_voxels(file, volume, slicing) if is_nifti(file) else _meta_image_voxels(file, volume)
        return voxels, slicing, _lowest(voxels)


def _nifti_voxels(file: str, volume: VolumeFile, slicing: Slicing) -> Voxels:
    """They stay on disk if each slice lies there in one piece."""
    import nibabel

    image: Any = nibabel.load(file, mmap=False)  # a mapped file that is cut short would kill the process
    on_disk = image.dataobj.reshape(volume.shape)
    return on_disk if slicing.axes[0] == 2 and not volume.compressed else np.asarray(on_disk)


def _meta_image_voxels(file: str, volume: VolumeFile) -> Voxels:
    import SimpleITK as sitk

    if not is_utf8(file):
        raise Unusable("the path of a MetaImage must be valid UTF-8; rename it")
    image = sitk.ReadImage(file, imageIO="MetaImageIO")
    count = image.GetDimension()
    axes = min(3, count)
    steps_mm = np.reshape(image.GetDirection(), (count, count)) * image.GetSpacing()
    if not (
        np.allclose(steps_mm[:axes, :axes], volume.affine[:axes, :axes], atol=1e-3)
        and np.allclose(image.GetOrigin()[:axes], volume.affine[:axes, 3], atol=1e-3)
    ):
        raise Unusable("its header gives its geometry in conflicting ways")
    return sitk.GetArrayFromImage(image).T.reshape(volume.shape)


def _lowest(voxels: Voxels) -> float:
    def planes() -> Iterator[Stored]:
        return (voxels[:, :, index] for index in range(voxels.shape[2]))

    extremes = np.array([(np.fmin.reduce(plane, None), np.fmax.reduce(plane, None)) for plane in planes()])
    lowest, highest = (extreme.reduce(extremes, None) for extreme in (np.fmin, np.fmax))
    if not max(-float(lowest), float(highest)) < 1e30:
        raise Unusable("holds values that are not finite")
    if lowest <= PADDING_CEILING_HU:
        lowest = min(plane.min(where=plane > PADDING_CEILING_HU, initial=highest) for plane in planes())
    return float(lowest)
