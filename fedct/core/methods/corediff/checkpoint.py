"""Read the tensors of the CoreDiff authors' checkpoints into our network."""

import re
from collections.abc import Mapping

from torch import Tensor

from fedct.core.methods.corediff.method import CoreDiff, CoreDiffSettings

_RENAMES = (
    (r"time_mlp\.1", "time.0"),
    (r"time_mlp\.3", "time.2"),
    (r"inc\.(\d)\.conv\.0", r"blocks.0.\1"),
    (r"conv(\d)\.(\d)\.conv\.0", r"blocks.\1.\2"),
    (r"mlp(\d)\.1", lambda match: f"steering.{int(match[1]) - 1}.time"),
    (r"adjust(\d)\.model\.9", lambda match: f"steering.{int(match[1]) - 1}.factors"),
    (r"adjust(\d)\.model\.(\d)", lambda match: f"steering.{int(match[1]) - 1}.error.{int(match[2]) // 3}"),
    (r"up(\d)\.up", lambda match: f"enlarge.{int(match[1]) - 1}"),
    (r"outc\.conv", "output"),
)


def from_authors_state(state: Mapping[str, Tensor]) -> CoreDiff:
    """Raises ValueError for any other state dict."""
    renamed = {}
    for name, tensor in state.items():
        if "unet." not in name:
            continue
        name = name.partition("unet.")[2]
        for pattern, replacement in _RENAMES:
            name = re.sub(f"^{pattern}", replacement, name)
        renamed[f"network.{name}"] = tensor.flatten(1) if name.endswith("factors.weight") else tensor
    first = renamed.get("network.blocks.0.0.weight")
    if first is None or first.ndim != 4:
        raise ValueError("it has no convolution denoise_fn.unet.inc.0.conv.0.weight")

    steps = next((value.numel() for name, value in state.items() if name.endswith("alphas_cumprod")), 10)
    settings = CoreDiffSettings(context_slices=first.shape[1] // 2, time_steps=steps, sampling_steps=steps)
    method = CoreDiff(settings)
    method.load_learned_state(renamed)
    return method
