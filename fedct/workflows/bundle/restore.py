"""Runs a bundle's graph on a NIfTI volume in HU. From fedct, under the Apache License 2.0."""

import gzip
import hashlib
import io
import warnings
from pathlib import Path
from typing import Any, Self

import nibabel
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from fedct.core.volume import context_indices
from fedct.dicom.elements import Unusable, decoding
from fedct.dicom.header import RESEARCH_LABEL, RESTORED_MARK
from fedct.dicom.pixel_coding import PixelCoding
from fedct.dicom.read_volume import HIGHEST_MINIMUM_HU, Slicing
from fedct.dicom.volume_file import VolumeFile, describe_volume, is_nifti, require_whole
from fedct.dicom.write_volume import NIFTI_GEOMETRY, as_short
from fedct.errors import FedctError, InputError
from fedct.storage.atomic_write import require_unused, write_file

_IN_HU = PixelCoding(1.0, 0.0, signed=True)


class Network(nn.Module):
    """Maps slices between their neighbours, (B, C, H, W), to (B, 1, H, W). All are HU, and NaN is padding."""

    def __init__(self, path: Path | str, sha256: str) -> None:
        super().__init__()
        archive = Path(path).read_bytes()
        if hashlib.sha256(archive).hexdigest() != sha256:
            raise InputError(f"{path} is damaged, or belongs to another bundle. Check bundle_root.")
        with warnings.catch_warnings(action="ignore"):  # about torch's own internals
            program = torch.export.load(io.BytesIO(archive))
            self.graph = program.module()
        self.context_slices = program.example_inputs[0][0].shape[1] // 2

    def train(self, mode: bool = True) -> Self:
        """MONAI calls `eval`, which an exported graph refuses."""
        return self

    @torch.no_grad()
    def forward(self, slices_hu: Tensor) -> Tensor:
        return torch.cat([self.graph(one[None]) for one in slices_hu])


def restore_file(network: Network, image: Path | str | None, output: Path | str | None) -> None:
    """Write what `fedct denoise --precision float32` would. Of the input's header, only the geometry is kept."""
    if not (is_nifti(str(image)) and is_nifti(str(output))):
        raise InputError(
            f"Found --image {image} and --output {output}. Name a .nii or .nii.gz file for each."
        )
    source, target = Path(str(image)), Path(str(output))
    require_unused(target)
    try:
        volume = describe_volume(str(source))
        with decoding():
            require_whole(volume)
            before: Any = nibabel.load(source, mmap=False)
            voxels_hu = np.asarray(before.dataobj).reshape(volume.shape).astype(np.float32)
        whole = np.array_equal(voxels_hu, as_short(voxels_hu))
        _restore(network, _ordered_slices(voxels_hu, volume))
    except Unusable as reason:
        raise InputError(f"Cannot use {source}: {reason}.") from None

    after = nibabel.Nifti1Image(as_short(voxels_hu).astype(np.int16) if whole else voxels_hu, None)
    for name in NIFTI_GEOMETRY:
        after.header[name] = before.header[name]
    after.header["descrip"] = f"{RESTORED_MARK} {RESEARCH_LABEL}. Denoised by a MONAI bundle from fedct"
    content = after.to_bytes()
    write_file(target, gzip.compress(content, 1, mtime=0) if target.suffix.lower() == ".gz" else content)


def _ordered_slices(voxels_hu: NDArray[np.float32], volume: VolumeFile) -> NDArray[np.float32]:
    """A view in which slices lie as DICOM's do, and rise along their normal. The network learnt them so."""
    if RESTORED_MARK in volume.note:
        raise Unusable("fedct has already denoised it; name the original scan")
    if np.isinf(voxels_hu).any():
        raise Unusable("holds values that are not finite")
    slicing = Slicing.of(volume.shape, volume.affine)
    slices_hu = slicing.view(voxels_hu)
    if slices_hu[0].size == 1:
        raise Unusable("its slices have one pixel each")
    if not any((_IN_HU.to_hu(hu) <= HIGHEST_MINIMUM_HU).any() for hu in slices_hu):
        raise Unusable(f"not in HU: nothing in it is below {HIGHEST_MINIMUM_HU:g}, as air and fat are")
    across, down, along = volume.affine[:3, slicing.axes].T
    rising = across @ np.cross(along, down) * (-1) ** len(slicing.flipped) > 0
    return slices_hu if rising else slices_hu[::-1]


def _restore(network: Network, slices_hu: NDArray[np.float32]) -> None:
    """In place. Padding keeps its value."""
    degraded_hu = [_IN_HU.to_hu(hu) for hu in slices_hu]
    adjoins = (False, *[True] * (len(slices_hu) - 1))
    for index, hu in enumerate(slices_hu):
        context = np.stack([degraded_hu[n] for n in context_indices(adjoins, index, network.context_slices)])
        restored_hu, seen = network(torch.from_numpy(context)[None])[0, 0].numpy(), ~_IN_HU.padding(hu)
        if not np.isfinite(restored_hu[seen]).all():
            raise FedctError("The model gave values that are not finite, so nothing was written.")
        np.copyto(hu, restored_hu, where=seen)
