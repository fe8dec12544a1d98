"""The one path from degraded slices to restored ones."""

import functools
import logging
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fedct.core.hardware import CPU, PRECISIONS, computing_in, fastest_precision
from fedct.core.hounsfield import AIR_HU, BODY_HU
from fedct.core.methods.method import Alignment, Method
from fedct.core.portions import Portions, must_fit
from fedct.core.shortcuts import Shortcuts, compiled, fused
from fedct.core.volume import Hu, context_indices
from fedct.errors import FedctError, InputError

log = logging.getLogger(__name__)

# A CPU is fastest on what fits its caches, a GPU on a full batch.
_BATCH_PIXELS = {"cpu": 256 * 256, "cuda": 8 * 512 * 512}
# A GPU works on the next batch while the last one is written.
_WORKS_AHEAD = {"cpu": False, "cuda": True}
_SHORTCUTS = {"cpu": [], "cuda": [fused(after_batches=1), compiled(after_batches=1000)]}
_PROBE_PX = 80
# The promise is 1 HU RMS and 0.5 HU mean over the body; a crop must pass with room to spare.
_PROBE_RMS_HU, _PROBE_MEAN_HU = 0.8, 0.35
_SHORTCUT_RMS_HU, _SHORTCUT_LARGEST_HU = 0.15, 5.0  # that room is all that a shortcut may take
_ADVICE = "or choose another device, such as --device cpu"


@dataclass(frozen=True)
class Blend:
    """Which steps to sample, and how to mix a method's candidates (CoreDiff's eq. 10)."""

    schedule: tuple[int, ...]
    weights: tuple[float, ...] = ()  # without any, the last candidate counts alone
    alignment: Alignment = field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.weights and not (
            all(weight >= 0 for weight in self.weights) and abs(sum(self.weights) - 1) < 1e-6
        ):
            raise ValueError("a blend needs weights, none negative, that sum to 1")

    def mix(self, candidates_hu: Tensor) -> Tensor:
        """(..., K, H, W) to (..., H, W). Pixels on which the candidates agree keep their exact value."""
        last_hu = candidates_hu[..., -1:, :, :]
        if not self.weights:
            return last_hu.squeeze(-3)
        if len(self.weights) != candidates_hu.shape[-3]:
            raise InputError("The calibration's weights do not fit its steps. Calibrate again.")
        weights = candidates_hu.new_tensor(self.weights)[:, None, None]
        return last_hu.squeeze(-3) + (weights * (candidates_hu - last_hu)).sum(-3)


class Restoration(nn.Module):
    """What `Restorer` computes in float32, with no branch on a pixel's value, so that it can be exported."""

    def __init__(self, method: Method, blend: Blend) -> None:
        super().__init__()
        self.method, self.blend = method, blend

    def forward(self, slices_hu: Tensor) -> Tensor:
        """(B, 2 * context_slices + 1, H, W) to (B, 1, H, W). A graph cannot raise, so failure gives NaN."""
        method, blend = self.method, self.blend
        estimates_hu = method.candidates(_filled(method, slices_hu), blend.schedule, blend.alignment)
        estimates_hu = estimates_hu.where(estimates_hu.isfinite().all(), torch.nan)
        return blend.mix(_confined(method, estimates_hu, slices_hu))[:, None]


class Restorer:
    """Applies a method. With `auto`, the first slice that shows a body settles the precision."""

    def __init__(self, method: Method, device: torch.device = CPU, precision: str = "auto") -> None:
        if precision != "auto" and precision not in PRECISIONS:
            raise InputError(f"There is no precision {precision!r}. Choose auto, {', '.join(PRECISIONS)}.")
        with must_fit("The model", device, _ADVICE):
            self.method = method.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.device = device
        self.precision = fastest_precision(device) if precision == "auto" else PRECISIONS[precision]
        self._unproven = precision == "auto" and self.precision != torch.float32
        self._portions = Portions(device, _ADVICE)
        self._shortcuts = Shortcuts(method, _SHORTCUTS[device.type])

    def candidates(
        self, slices_hu: Tensor, schedule: tuple[int, ...], alignment: Alignment | None = None
    ) -> Tensor:
        """As the method's, but padding (NaN) and values outside its range come back as they went in."""
        return self._begin(slices_hu, schedule, alignment)()

    def restore(
        self,
        read: Callable[[int], Hu],
        adjoins: tuple[bool, ...],
        blend: Blend | None = None,
        indices: Sequence[int] | None = None,
    ) -> Iterator[Hu]:
        """Stream a series, or some of its slices, holding only a few batches."""
        blend = blend or Blend(self.method.schedule())
        indices = range(len(adjoins)) if indices is None else indices
        reach = self.method.context_slices
        read_once = functools.lru_cache(2 * reach + 1)(read)
        size = max(1, _BATCH_PIXELS[self.device.type] // read_once(indices[0]).size)

        def load(start: int) -> Tensor:
            contexts = (context_indices(adjoins, index, reach) for index in indices[start : start + size])
            slices_hu = torch.from_numpy(
                np.array([[read_once(index) for index in context] for context in contexts])
            )
            if self.device.type != "cuda":
                return slices_hu
            with torch.cuda.device(self.device):  # or this thread would take memory on the first GPU
                return slices_hu.pin_memory()

        def collected(wait: Callable[[], Tensor] | None) -> list[Hu]:
            return list(blend.mix(wait()).cpu().numpy()) if wait else []

        with ThreadPoolExecutor(1) as reader:
            upcoming, begun = reader.submit(load, 0), None
            for start in range(0, len(indices), size):
                slices_hu = upcoming.result()
                if start + size < len(indices):
                    upcoming = reader.submit(load, start + size)
                earlier_hu = collected(begun)  # first: a copy to the host waits for all work begun before it
                begun = self._begin(slices_hu, blend.schedule, blend.alignment)
                yield from earlier_hu
                if not _WORKS_AHEAD[self.device.type]:
                    yield from collected(begun)
                    begun = None
            yield from collected(begun)

    def _begin(
        self, slices_hu: Tensor, schedule: tuple[int, ...], alignment: Alignment | None
    ) -> Callable[[], Tensor]:
        """Set the device to work on a batch. The function that comes back waits for its candidates."""

        def of_part(part_hu: Tensor) -> tuple[Tensor, Tensor]:
            part_hu = part_hu.to(self.device, non_blocking=part_hu.is_pinned())
            filled_hu = _filled(self.method, part_hu)
            if self._unproven:
                self._check_precision(filled_hu, schedule)
            run = functools.partial(self._run, filled_hu, schedule, self.precision, alignment)
            estimates_hu = self._shortcuts.run((part_hu.shape, schedule, self.precision), run, _agree)
            return _confined(self.method, estimates_hu, part_hu), estimates_hu.isfinite().all()

        def in_parts_of(size: int) -> tuple[Tensor, Tensor]:
            parts_hu, finite = zip(*map(of_part, slices_hu.split(size)), strict=True)
            return torch.cat(parts_hu), torch.stack(finite)

        candidates_hu, finite = self._portions.fitted(slices_hu.shape, in_parts_of)

        def wait() -> Tensor:
            if not finite.all():
                raise FedctError("The model gave values that are not finite. Try --precision float32.")
            return candidates_hu

        return wait

    @torch.no_grad()
    def _run(
        self,
        slices_hu: Tensor,
        schedule: tuple[int, ...],
        precision: torch.dtype,
        alignment: Alignment | None = None,
    ) -> Tensor:
        with computing_in(precision, self.device):
            return self.method.eval().candidates(slices_hu, schedule, alignment)

    def _check_precision(self, slices_hu: Tensor, schedule: tuple[int, ...]) -> None:
        """Fall back to float32 unless 16 bits agree with it on the densest crop, where rounding is coarsest."""
        middle_hu = slices_hu[:, self.method.context_slices]
        rows, columns = (min(_PROBE_PX, n) for n in middle_hu.shape[1:])
        density = F.avg_pool2d(middle_hu, (rows, columns), stride=16)
        index, top, left = (int(n) for n in np.unravel_index(int(density.argmax()), density.shape))
        crop_hu = slices_hu[index, None, :, 16 * top : 16 * top + rows, 16 * left : 16 * left + columns]
        body = crop_hu[0, self.method.context_slices] > BODY_HU
        if not body.any():
            return
        fast_hu, exact_hu = (self._run(crop_hu, schedule, p)[0, -1] for p in (self.precision, torch.float32))
        self._unproven = False  # only now: a probe that ran out of memory has proved nothing
        error_hu = (fast_hu - exact_hu)[body]
        rms_hu, mean_hu = float(error_hu.square().mean().sqrt()), float(error_hu.mean())
        if not (rms_hu <= _PROBE_RMS_HU and abs(mean_hu) <= _PROBE_MEAN_HU):
            log.info(
                "Using float32: in 16 bits this model moves by %.1f HU RMS, %.1f HU mean.", rms_hu, mean_hu
            )
            self.precision = torch.float32


def _agree(plain_hu: Tensor, fast_hu: Tensor) -> bool:
    """In every candidate of every slice. NaN agrees with nothing."""
    error_hu = fast_hu - plain_hu
    rms_hu = error_hu.square().mean((2, 3)).sqrt()
    return bool(rms_hu.max() <= _SHORTCUT_RMS_HU and error_hu.abs().max() <= _SHORTCUT_LARGEST_HU)


def _filled(method: Method, slices_hu: Tensor) -> Tensor:
    """Within the method's range, and without padding. Where only a neighbour is padded, the slice stands in."""
    middle_hu = slices_hu[:, method.context_slices, None]
    return torch.where(slices_hu.isnan(), middle_hu, slices_hu).nan_to_num(AIR_HU).clamp(*method.hu_range)


def _confined(method: Method, estimates_hu: Tensor, slices_hu: Tensor) -> Tensor:
    """Estimates within the method's range, and the input itself wherever that lies outside it."""
    middle_hu, (low_hu, high_hu) = slices_hu[:, method.context_slices, None], method.hu_range
    inside = (middle_hu >= low_hu) & (middle_hu <= high_hu)
    return torch.where(inside, estimates_hu.clamp(low_hu, high_hu), middle_hu)
