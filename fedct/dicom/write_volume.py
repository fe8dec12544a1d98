"""Writes a derived series as a NIfTI or MetaImage volume."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedct.core.volume import Hu
from fedct.dicom.derivation import Derivation, require_numbers
from fedct.dicom.header import RESEARCH_LABEL
from fedct.dicom.pixel_coding import PADDING_CEILING_HU
from fedct.dicom.read_pixels import read_stored
from fedct.dicom.read_volume import Slicing
from fedct.dicom.series import Series, refusing
from fedct.dicom.volume_file import LPS_TO_RAS, describe_volume, is_nifti
from fedct.errors import InputError

_SLACK_MM = 0.05  # positions are rounded
_NIFTI_NOTE_BYTES = 79
NIFTI_GEOMETRY = """pixdim xyzt_units qform_code sform_code quatern_b quatern_c quatern_d qoffset_x qoffset_y
    qoffset_z srow_x srow_y srow_z""".split()  # noqa: SIM905
_SHORT = np.iinfo(np.int16)


def write_volume(source: Series, slices_hu: Iterable[Hu], path: Path, derivation: Derivation) -> None:
    """A volume keeps its own axes. Values are whole HU in 16 bits if the source's are, and else float32."""
    shape, affine, slicing = _layout(source, path)
    voxels: NDArray[Any] = np.zeros(shape, np.int16, order="F")
    for index, (header, hu) in enumerate(zip(source.headers, slices_hu, strict=True)):
        with refusing(header.path):
            coding, stored = header.shared.coding, read_stored(header)
        before_hu, padded = coding.rescaled(stored), coding.padding(stored)
        require_numbers(hu, padded)
        if voxels.dtype == np.int16 and not np.array_equal(before_hu, as_short(before_hu)):
            voxels = voxels.astype(np.float32)
        hu = np.where(padded, before_hu, np.maximum(hu, PADDING_CEILING_HU + 1))
        slices = slicing.view(voxels)
        slices[header.frame if source.is_volume else index] = as_short(hu) if voxels.dtype == np.int16 else hu
    note = " ".join([*derivation.marks(source), f"{RESEARCH_LABEL}.", derivation.description])
    if is_nifti(path.name):
        _save_nifti(voxels, LPS_TO_RAS @ affine, note, path, source)
    else:
        _save_meta_image(voxels, affine, note, path)


def as_short(hu: Hu) -> Hu:
    return np.rint(hu).clip(_SHORT.min, _SHORT.max)


def _layout(source: Series, path: Path) -> tuple[tuple[int, ...], NDArray[np.float64], Slicing]:
    """Refuses, before any work, a series whose slices a volume would move."""
    if source.is_volume:
        with refusing(source.place):
            volume = describe_volume(source.headers[0].file)
        return volume.shape, volume.affine, Slicing.of(volume.shape, volume.affine)
    corners_mm, normal = (
        np.array([header.corner_mm for header in source.headers]),
        np.array(source.grid.normal),
    )
    span_mm = source.positions_mm[-1] - source.positions_mm[0]
    step_mm = normal * (span_mm / (len(source) - 1) if span_mm else source.protocol.thickness_mm or 1)
    strays_mm = corners_mm - corners_mm[0] - np.arange(len(source))[:, None] * step_mm
    if np.abs(strays_mm).max() > _SLACK_MM:
        fault = (
            "uneven spacing or a gap" if np.abs(strays_mm @ normal).max() > _SLACK_MM else "a tilted gantry"
        )
        raise InputError(
            f"{source.place} has {fault}, which {path.name} cannot hold. Name a folder, for DICOM."
        )
    (row_mm, column_mm), (along, down) = source.spacing_mm, np.reshape(source.grid.orientation, (2, 3))
    affine = np.eye(4)
    affine[:3] = np.stack([column_mm * along, row_mm * down, step_mm, corners_mm[0]], 1)
    return (*source.shape[::-1], len(source)), affine, Slicing((2, 1, 0), ())


def _save_nifti(
    voxels: NDArray[Any], affine: NDArray[np.float64], note: str, path: Path, source: Series
) -> None:
    import nibabel

    image = nibabel.Nifti1Image(voxels, affine)
    image.set_sform(affine, "scanner")
    image.set_qform(affine, "scanner")
    image.header.set_xyzt_units("mm")
    if source.is_volume and is_nifti(source.place.name):
        # Readers choose differently between a file's two orientations, so both stay as they were.
        before: Any = nibabel.load(source.place).header
        for name in NIFTI_GEOMETRY:
            image.header[name] = before[name]
        image = type(image)(voxels, None, image.header)
    image.header["descrip"] = note.encode("ascii", "replace")[:_NIFTI_NOTE_BYTES]
    image.to_filename(path)


def _save_meta_image(voxels: NDArray[Any], affine: NDArray[np.float64], note: str, path: Path) -> None:
    import SimpleITK as sitk

    image, spacing_mm = sitk.GetImageFromArray(voxels.T), np.linalg.norm(affine[:3, :3], axis=0)
    image.SetSpacing(spacing_mm.tolist())
    image.SetDirection((affine[:3, :3] / spacing_mm).flatten().tolist())
    image.SetOrigin(affine[:3, 3].tolist())
    image.SetMetaData("Description", " ".join(note.encode("ascii", "replace").decode().split()))
    sitk.WriteImage(image, path)
