"""What every writer says of, and demands of, new pixels."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from fedct.core.volume import Hu
from fedct.dicom.header import CONE_BEAM_MARK, RESTORED_MARK
from fedct.dicom.series import Series
from fedct.errors import FedctError


@dataclass(frozen=True)
class Derivation:
    label: str  # a few words for the series' description
    description: str  # how the images were made
    dose_fraction: float | None = None  # marks a simulated dose
    cone_beam: bool = False  # marks a simulated cone-beam scan; with neither, it is a restoration

    def marks(self, source: Series) -> list[str]:
        applying = {
            CONE_BEAM_MARK: self.cone_beam or source.protocol.cone_beam,
            RESTORED_MARK: source.denoised or (not self.cone_beam and self.dose_fraction is None),
        }
        return [mark for mark, applies in applying.items() if applies]


def require_numbers(hu: Hu, padded: NDArray[np.bool_]) -> None:
    if hu.shape != padded.shape:
        raise ValueError(f"A slice of shape {hu.shape} cannot stand for one of shape {padded.shape}.")
    if not (np.isfinite(hu) | padded).all():
        raise FedctError(
            "A result holds values that are not numbers, so it was not written. Try float32 precision."
        )
