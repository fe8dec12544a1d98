"""RED-CNN (Chen et al., 2017): five convolutions and five transposed ones, with three shortcuts. The baseline."""

from dataclasses import dataclass
from itertools import pairwise
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fedct.core.limits import require_scaling, require_within
from fedct.core.methods.method import Alignment, Method, Objective, Stage
from fedct.core.slices import SlicePairs
from fedct.errors import InputError

_DEPTH, _KERNEL_PX = 5, 5
_SMALLEST_PX = _DEPTH * (_KERNEL_PX - 1) + 1  # the convolutions are not padded


@dataclass(frozen=True)
class RedCnnSettings:
    """The authors' network, with the scaling and loss of fedct's CoreDiff, so that the two compare fairly."""

    width: int = 96
    hu_range: tuple[float, float] = (-1400.0, 3072.0)
    input_unit_hu: float = 400.0
    output_unit_hu: float = 60.0
    relative_loss_floor_hu: float | None = 5.0

    def __post_init__(self) -> None:
        require_within(1, 256, width=self.width)
        require_scaling(self.hu_range, self.input_unit_hu, self.output_unit_hu, self.relative_loss_floor_hu)


class RedCnn(Method):
    name = "redcnn"
    settings_type = RedCnnSettings
    settings: RedCnnSettings
    replayable = True

    def __init__(self, settings: RedCnnSettings) -> None:
        super().__init__(settings)
        self.context_slices, self.hu_range = 0, settings.hu_range
        channels = list(pairwise([1, *[settings.width] * _DEPTH]))
        self.encoder = nn.ModuleList(nn.Conv2d(a, b, _KERNEL_PX) for a, b in channels)
        self.decoder = nn.ModuleList(nn.ConvTranspose2d(b, a, _KERNEL_PX) for a, b in reversed(channels))
        for name, value in self.named_parameters():
            if name.endswith("bias") or name.startswith(f"decoder.{_DEPTH - 1}"):
                nn.init.zeros_(value)  # training starts from the identity
            else:
                nn.init.kaiming_normal_(value, nonlinearity="relu")

    def stages(self) -> tuple[Stage, ...]:
        return (Stage("denoiser", (Objective(dict(self.named_parameters()), self.loss),)),)

    def schedule(self, steps: int | None = None) -> tuple[int, ...]:
        if steps not in (None, 1):
            raise InputError(f"RED-CNN takes one step, not {steps}. Leave --steps out.")
        return (0,)

    def loss(self, batch: SlicePairs, rng: torch.Generator) -> Tensor:
        error = batch.mean_square_error(self._restore(batch.degraded_hu))
        return error / batch.error_unit(self.settings.relative_loss_floor_hu, self.settings.output_unit_hu)

    def candidates(
        self, degraded_hu: Tensor, schedule: tuple[int, ...], alignment: Alignment | None = None
    ) -> Tensor:
        """The input and the output."""
        return torch.cat([degraded_hu, self._restore(degraded_hu)], dim=1)

    def _restore(self, image_hu: Tensor) -> Tensor:
        """The authors' last ReLU is left out: it only clips at the lower end of the range, as every caller does."""
        rows, columns = image_hu.shape[-2:]
        right, below = (cast(int, torch.sym_max(0, _SMALLEST_PX - n)) for n in (columns, rows))
        x = F.pad(image_hu / self.settings.input_unit_hu, (0, right, 0, below), mode="replicate")
        # In place only without gradients: hooks that read per-sample gradients need a layer's output.
        in_place, shortcuts = not torch.is_grad_enabled(), []
        for index, layer in enumerate(self.encoder):
            x = F.relu(layer(x), in_place)
            shortcuts += [x] * (index % 2)
        *hidden, last = self.decoder
        for index, layer in enumerate(hidden):
            x = F.relu(layer(x) if index % 2 else layer(x) + shortcuts.pop(), in_place)
        return image_hu + self.settings.output_unit_hu * last(x)[..., :rows, :columns].float()
