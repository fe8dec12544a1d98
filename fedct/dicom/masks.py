"""The mask that lies beside a volume, as SynthRAD's do."""

import numpy as np

from fedct.core.volume import Hu
from fedct.dicom.elements import Unusable
from fedct.dicom.pair_series import matching_slices
from fedct.dicom.read_pixels import read_stored
from fedct.dicom.read_volume import read_volume_headers
from fedct.dicom.series import Series, refusing
from fedct.dicom.stacks import positions_mm
from fedct.dicom.volume_names import mask_beside


class Mask:
    def __init__(self, series: Series) -> None:
        self.path = mask_beside(series.place) if series.is_volume else None
        self.fingerprint = ""
        if self.path:
            with refusing(self.path):
                headers = read_volume_headers(str(self.path))
                ordered = sorted(zip(positions_mm(headers), headers, strict=True), key=lambda pair: pair[0])
                mask = Series("", "", tuple(header for _, header in ordered))
                self._headers = [mask.headers[index] for _, index in matching_slices(series, mask)]
                if len(self._headers) < len(series):
                    raise Unusable(f"it is not on the grid of {series.place.name}")
            self.fingerprint = mask.fingerprint

    def apply(self, hu: Hu, index: int) -> Hu:
        """A slice of the series, with padding where the mask is zero. Without a mask it stays as it is."""
        if not self.path:
            return hu
        with refusing(self.path):
            return np.where(read_stored(self._headers[index], in_hu=False) > 0, hu, np.float32(np.nan))
