"""Slices side by side, as a PNG."""

import io
from collections.abc import Mapping, Sequence

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from fedct.core.hounsfield import SOFT_TISSUE_WINDOW_HU
from fedct.core.volume import Hu

_PANEL_PX, _CAPTION_PX = 512, 28


def picture(rows: Sequence[Mapping[str, Hu]]) -> bytes:
    """Each row maps captions to slices, which are shown in a soft-tissue window."""
    low_hu, high_hu = SOFT_TISSUE_WINDOW_HU
    row_px = _PANEL_PX + _CAPTION_PX
    sheet = Image.new("L", (_PANEL_PX * max(map(len, rows)), row_px * len(rows) + _CAPTION_PX))
    draw, font = ImageDraw.Draw(sheet), ImageFont.load_default(18)
    for row, panels in enumerate(rows):
        for column, (caption, hu) in enumerate(panels.items()):
            grey = (
                np.interp(np.nan_to_num(hu, nan=low_hu), (low_hu, high_hu), (0, 255)).round().astype(np.uint8)
            )
            size = tuple(max(1, n * _PANEL_PX // max(hu.shape)) for n in hu.shape)
            # Interpolation would hide the very noise that the picture is about.
            panel = Image.fromarray(grey).resize((size[1], size[0]), Image.Resampling.NEAREST)
            sheet.paste(panel, (column * _PANEL_PX, row * row_px + _CAPTION_PX))
            draw.text((column * _PANEL_PX + 8, row * row_px + 4), caption, 255, font)
    draw.text(
        (8, len(rows) * row_px + 4), f"Window [{low_hu:g}, {high_hu:g}] HU. Research use only.", 160, font
    )
    sheet.save(content := io.BytesIO(), "PNG", compress_level=3)
    return content.getvalue()
