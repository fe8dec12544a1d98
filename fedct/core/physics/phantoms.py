"""Generated patients: an upper abdomen and the lung bases, with lesions, scanned at a routine dose."""

import math
from dataclasses import dataclass, replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from fedct.core.hounsfield import AIR_HU
from fedct.core.physics.low_dose import Scanner, missing_noise, smooth_kernel, with_noise
from fedct.core.volume import Hu, Volume

FIELD_MM = 380.0
THICKNESS_MM = 3.0


@dataclass(frozen=True)
class Phantom:
    scan: Volume
    clean_hu: Hu  # the scan without its noise
    lesions: np.ndarray  # bool, as the scan: where lesions lie


class _Canvas:
    """Paints soft-edged ellipsoids on a gently warped grid. x runs to the patient's left, y to the back."""

    def __init__(self, slices: int, size_px: int, rng: np.random.Generator) -> None:
        self.rng, self.pixel_mm = rng, FIELD_MM / size_px
        self.hu = torch.full((slices, size_px, size_px), AIR_HU)
        axis_mm = (torch.arange(size_px) - (size_px - 1) / 2) * self.pixel_mm
        scale = rng.uniform(0.85, 1.08)
        self.x = (axis_mm + 4 * self.field(70) + self.field(18)) / scale
        self.y = (axis_mm[:, None] + 4 * self.field(70) + self.field(18)) / scale
        self.z = (torch.arange(slices)[:, None, None] - (slices - 1) / 2) * THICKNESS_MM

    def field(self, grain_mm: float) -> Tensor:
        """Smooth random values of about unit size."""
        knots = [math.ceil(mm / grain_mm) + 1 for mm in (len(self.hu) * THICKNESS_MM, FIELD_MM, FIELD_MM)]
        values = torch.from_numpy(self.rng.standard_normal(knots, np.float32))
        planes = F.interpolate(values[None], self.hu.shape[1:], mode="bicubic")
        return F.interpolate(planes[None], self.hu.shape, mode="trilinear")[0, 0]

    def ellipsoid(self, centre_mm: tuple[float, ...], radii_mm: tuple[float, ...]) -> Tensor:
        """The share of each pixel that lies inside. With two radii it runs through all slices."""
        axes = zip((self.x, self.y, self.z), centre_mm, radii_mm, strict=False)
        radius = torch.as_tensor(sum(((axis - c) / r) ** 2 for axis, c, r in axes)).sqrt()
        return torch.sigmoid((1 - radius) * (3 * min(radii_mm) / self.pixel_mm))

    def paint(self, share: Tensor, hu: Tensor | float) -> Tensor:
        self.hu += share * (hu - self.hu)
        return share


def generate_phantom(seed: int, slices: int = 12, size_px: int = 256, kernel_cutoff: float = 0.4) -> Phantom:
    """The same seed gives the same patient. A higher `kernel_cutoff` (cycles per pixel) gives finer noise."""
    rng = np.random.default_rng(seed)
    canvas, between = _Canvas(slices, size_px, rng), rng.uniform
    paint, ellipsoid, texture = canvas.paint, canvas.ellipsoid, canvas.field(7)
    fat_hu, muscle_hu, blood_hu = -100 + 5 * texture, 50 + 4 * texture, between(120, 230)
    height_mm = len(canvas.hu) * THICKNESS_MM / 2

    width_mm, depth_mm, fat_mm = between(150, 165), between(105, 120), between(8, 22)
    paint(ellipsoid((0, 0), (width_mm, depth_mm)), 30)
    paint(ellipsoid((0, 0), (width_mm - 2, depth_mm - 2)), fat_hu)
    width_mm, depth_mm = width_mm - fat_mm, depth_mm - fat_mm
    paint(ellipsoid((0, 0), (width_mm, depth_mm)), muscle_hu)
    cavity = paint(ellipsoid((0, -3), (width_mm - 14, depth_mm - 14)), fat_hu)

    for _ in range(7):  # bowel, some of it with gas
        centre, radius = (between(0, 90), between(-65, 10), between(-20, 20)), between(9, 17)
        paint(cavity * ellipsoid(centre, (radius, radius, 60)), 75)
        paint(cavity * ellipsoid(centre, (radius - 3, radius - 3, 55)), float(rng.choice([15, 25, -980])))
    paint(cavity * ellipsoid((88, 30, 0), (30, 36, 90)), between(90, 125) + 3 * texture)  # spleen
    paint(cavity * ellipsoid((48, 45, -25), (20, 24, 55)), blood_hu)  # kidney
    liver_hu = between(65, 115) + 3 * texture
    liver = paint(cavity * ellipsoid((-62, -12, 0), (between(60, 72), between(58, 68), 130)), liver_hu)
    paint(liver * torch.sigmoid(8 * (canvas.field(9) - 1.6)), blood_hu)  # its vessels
    lung_hu = -850 + 15 * texture + 800 * torch.sigmoid(6 * (canvas.field(5) - 1.5))
    for side in (-1, 1):
        paint(cavity * ellipsoid((side * 68, 66, between(20, 45)), (52, 30, 70)), lung_hu)

    lesions = torch.zeros_like(canvas.hu)
    for _ in range(4):
        centre = (between(-95, -40), between(-45, 10), between(-height_mm, height_mm))
        lesion = ellipsoid(centre, (between(4, 10),) * 3)
        lesions += paint(lesion, liver_hu + rng.choice([-1, -1, 1]) * between(20, 45))

    spine_mm = depth_mm - 42
    paint(ellipsoid((16, spine_mm - 32), (11, 11)), blood_hu)  # aorta
    ribs = [
        ((width_mm - 8) * math.sin(angle), (depth_mm - 8) * math.cos(angle), 6.0, 5.0)
        for angle in np.linspace(-2.1, 2.1, 10) + between(-0.1, 0.1, 10)
    ]
    for x, y, across, along in [(0, spine_mm, 20, 16), (0, spine_mm + 26, 4, 12), *ribs]:
        paint(ellipsoid((x, y), (across, along)), between(600, 1000))
        paint(ellipsoid((x, y), (across - 2.5, along - 2.5)), 200 + 40 * texture)

    # Photons in step with the matrix give 10 to 20 HU of noise at any size.
    scanner = Scanner(canvas.pixel_mm, kernel=smooth_kernel(kernel_cutoff))
    scanner = replace(scanner, photons=between(3.5e4, 5.5e4) * 1.5 / canvas.pixel_mm)
    adjoins = (False, *[True] * (slices - 1))
    # What half the dose lacks is as much noise as the whole dose has.
    noise_hu = missing_noise(canvas.hu, adjoins, scanner, 0.5, torch.Generator().manual_seed(seed))
    scan_hu = with_noise(canvas.hu, torch.stack(list(noise_hu)), scanner.floor_hu).round()
    scan = Volume(scan_hu.numpy(), (canvas.pixel_mm, canvas.pixel_mm), adjoins)
    return Phantom(scan, canvas.hu.numpy(), (lesions > 0.5).numpy())
