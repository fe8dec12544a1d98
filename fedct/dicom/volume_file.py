"""How a NIfTI or MetaImage file is laid out, read from its header alone and checked before any voxel is."""

import gzip
import math
import os
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from fedct.dicom.elements import DAMAGED, Unusable, decoding

NIFTI_SUFFIXES, META_SUFFIXES = (".nii", ".nii.gz"), (".mha", ".mhd")
VOLUME_SUFFIXES = (*NIFTI_SUFFIXES, *META_SUFFIXES)
LPS_TO_RAS = np.diag([-1.0, -1.0, 1.0, 1.0])
"""And back. DICOM and MetaImage count towards the left and the back, NIfTI the other way."""
_MAX_VOLUME_BYTES = 8 * 2**30
_MOST_DEFLATION = 1032
_BLOCK_BYTES = 2**20
_META_BYTES = {"CHAR": 1, "SHORT": 2, "INT": 4, "LONG": 4, "FLOAT": 4, "LONG_LONG": 8, "DOUBLE": 8}
_MM_PER_UNIT = {"meter": 1e3, "micron": 1e-3}


@dataclass(frozen=True)
class VolumeFile:
    shape: tuple[int, ...]  # three axes, the fastest first
    affine: NDArray[np.float64]  # from a voxel's indices to DICOM's patient coordinates, in mm
    note: str
    data: Path  # the file that holds the voxels
    data_at: int
    data_bytes: int
    compressed: bool
    rescale: tuple[float, float] = (1.0, 0.0)  # what its reader leaves to be applied
    exact: bool = False  # whether the voxels must end the file


def is_volume(name: str) -> bool:
    return name.lower().endswith(VOLUME_SUFFIXES)


def is_nifti(name: str) -> bool:
    return name.lower().endswith(NIFTI_SUFFIXES)


def is_utf8(path: str) -> bool:
    """SimpleITK aborts the process on any other path."""
    return path.encode(errors="replace").decode() == path


def describe_volume(file: str) -> VolumeFile:
    """Raises Unusable, and OSError."""
    with decoding():
        volume = _nifti(Path(file)) if is_nifti(file) else _meta_image(Path(file))
    if not 0 < volume.data_bytes <= _MAX_VOLUME_BYTES:
        size = " x ".join(map(str, volume.shape))
        raise Unusable(f"declares {size} voxels, and a volume may hold up to {_MAX_VOLUME_BYTES >> 30} GiB")
    if volume.data.stat().st_size * (_MOST_DEFLATION if volume.compressed else 1) < (
        volume.data_at + volume.data_bytes
    ):
        raise Unusable(DAMAGED)
    if (
        volume.exact and volume.data.stat().st_size > volume.data_at + volume.data_bytes + 2
    ):  # or a line's end
        raise Unusable("holds more voxels than it declares, so its size or its type is wrong")
    steps_mm = np.linalg.norm(volume.affine[:3, :3], axis=0)
    if not (
        np.abs(volume.affine).max() < 1e9
        and all(1e-4 <= step_mm <= 100 for step_mm in steps_mm)
        and abs(np.linalg.det(volume.affine)) > 0.5 * steps_mm.prod()
    ):
        raise Unusable("has no valid spacing and orientation")
    return volume


def require_whole(volume: VolumeFile) -> None:
    """Inflate a file once without keeping it: readers skip its checksum, and ITK's fills what is missing."""
    if not volume.compressed:
        return
    count = 0
    with volume.data.open("rb") as file:
        if is_nifti(volume.data.name):
            blocks = iter(partial(gzip.GzipFile(fileobj=file).read, _BLOCK_BYTES), b"")
            count = -volume.data_at
        else:
            file.seek(volume.data_at)
            blocks = _inflate(partial(file.read, _BLOCK_BYTES))
        for block in blocks:
            if (count := count + len(block)) > volume.data_bytes + _BLOCK_BYTES:
                break
    if not 0 <= count - volume.data_bytes <= (_BLOCK_BYTES if is_nifti(volume.data.name) else 0):
        raise Unusable(DAMAGED)


def _inflate(read: Callable[[], bytes]) -> Iterator[bytes]:
    inflater = zlib.decompressobj(32 + zlib.MAX_WBITS)
    while not inflater.eof:
        deflated = inflater.unconsumed_tail or read()
        block = inflater.decompress(deflated, _BLOCK_BYTES)
        if not deflated and not block and not inflater.eof:
            raise Unusable(DAMAGED)
        yield block


def _nifti(path: Path) -> VolumeFile:
    import nibabel

    image = nibabel.load(path)
    assert isinstance(image, nibabel.Nifti1Image)
    header, dtype = image.header, image.get_data_dtype()
    if dtype.kind not in "iuf":
        raise Unusable("not a greyscale image")
    shape, mm = _three_axes(image.shape), _MM_PER_UNIT.get(header.get_xyzt_units()[0], 1)
    # Where a file gives no orientation, nibabel would invent one that ITK does not share.
    placed = header["qform_code"] or header["sform_code"]
    affine = LPS_TO_RAS @ image.affine if placed else np.diag([*np.abs(image.affine.diagonal()[:3]), 1])
    return VolumeFile(
        shape,
        np.diag([mm, mm, mm, 1]) @ affine,
        header["descrip"].item().decode(errors="replace"),
        *(path, image.dataobj.offset, math.prod(shape) * dtype.itemsize, path.suffix.lower() == ".gz"),  # type: ignore[attr-defined]
    )


def _meta_image(path: Path) -> VolumeFile:
    fields: dict[str, str] = {}
    with path.open("rb") as file:
        while "ElementDataFile" not in fields:
            if file.tell() > _BLOCK_BYTES or not (line := file.readline(_BLOCK_BYTES)):
                raise Unusable(DAMAGED)
            key, _, value = os.fsdecode(line).partition("=")
            fields[key.strip()] = value.strip()
        data, data_at = path, file.tell()

    def numbers(default: object, *keys: str) -> NDArray[np.float64]:
        return np.array(next((fields[key].split() for key in keys if key in fields), default), float)

    if (name := fields["ElementDataFile"]).upper() != "LOCAL":
        data, data_at = path.parent / name, max(0, int(fields.get("HeaderSize", 0)))
        if data.parent != path.parent or not data.is_file():
            raise Unusable("its voxels are not in one file beside it")
    if fields.get("ElementNumberOfChannels", "1") != "1":
        raise Unusable("not a greyscale image")
    compressed = fields.get("CompressedData", "").lower().startswith(("t", "1"))
    sizes = tuple(map(int, fields["DimSize"].split()))
    shape, axes, affine = _three_axes(sizes), len(sizes), np.eye(max(4, len(sizes) + 1))
    directions = numbers(np.eye(axes), "TransformMatrix", "Rotation", "Orientation").reshape(axes, axes)
    affine[:axes, :axes] = directions.T * numbers(np.ones(axes), "ElementSpacing", "ElementSize")
    affine[:axes, -1] = numbers(np.zeros(axes), "Offset", "Origin", "Position")
    slope, intercept = (
        float(fields.get(f"ElementToIntensityFunction{key}", n)) for key, n in (("Slope", 1), ("Offset", 0))
    )
    if not (1e-6 <= slope < 1e9 and abs(intercept) < 1e9):
        raise Unusable("has no valid intensity function")
    return VolumeFile(
        shape,
        affine[np.ix_([0, 1, 2, -1], [0, 1, 2, -1])],
        fields.get("Description", ""),
        *(data, data_at),
        math.prod(shape) * _META_BYTES[fields["ElementType"].removeprefix("MET_").removeprefix("U")],
        compressed,
        (slope, intercept),
        not compressed and fields.get("HeaderSize") != "-1",
    )


def _three_axes(sizes: tuple[int, ...]) -> tuple[int, ...]:
    if len(sizes) < 2 or math.prod(sizes[3:]) != 1:
        raise Unusable(f"has {len(sizes)} dimensions; save each volume in a file of its own")
    return (*map(int, sizes), 1)[:3]
