"""A model's whole computation as one torch.export archive, for slices of any size."""

import io
import warnings

import torch
import torch.fx.experimental._config as shape_config
from torch import nn

from fedct.core.hounsfield import AIR_HU
from fedct.core.inference import Blend, Restoration, Restorer
from fedct.errors import FedctError

TOLERANCE_HU = 0.05
_EXAMPLE_PX = (150, 171)  # unequal, or the graph would tie rows to columns
_PROBES_PX = ((5, 70), (33, 17), (137, 264))


def graph_bytes(restorer: Restorer, blend: Blend) -> bytes:
    """The graph maps one slice with its neighbours, (1, C, H, W), to (1, 1, H, W)."""
    module = Restoration(restorer.method, blend).eval().requires_grad_(False)
    example_hu = torch.zeros(1, 2 * restorer.method.context_slices + 1, *_EXAMPLE_PX)
    with torch.no_grad(), warnings.catch_warnings(action="ignore"):  # about torch's own internals
        module(example_hu)  # what a method sets up on first use stays out of the graph
        sizes = dict.fromkeys((2, 3), torch.export.Dim.DYNAMIC)
        try:
            # torch would assume that no size is 1.
            with shape_config.patch(backed_size_oblivious=True):  # type: ignore[attr-defined]
                program = torch.export.export(module, (example_hu,), dynamic_shapes=(sizes,), strict=False)
        except Exception as error:  # the tracer has no one class for what it cannot follow
            raise FedctError(
                f"torch {torch.__version__} cannot trace this model ({str(error).strip()[:200]}), so no bundle "
                "was written. Use the versions in fedct's requirements.lock."
            ) from error
        for part in program.graph_module.modules():
            for node in part.graph.nodes if isinstance(part, torch.fx.GraphModule) else ():
                for key in ("stack_trace", "from_node"):  # they name this machine's files
                    node.meta.pop(key, None)
        torch.export.save(program, archive := io.BytesIO())
    return archive.getvalue()


def require_same_hu(network: nn.Module, restorer: Restorer, blend: Blend) -> float:
    """The largest difference from fedct's own result, on generated slices with padding and metal."""
    rng, largest_hu = torch.Generator().manual_seed(0), 0.0
    for rows, columns in _PROBES_PX:
        slices_hu = 60 * torch.randn(1, 2 * restorer.method.context_slices + 1, rows, columns, generator=rng)
        slices_hu[..., : columns // 4] += AIR_HU
        slices_hu[..., 0, :3], slices_hu[..., -1, -1] = torch.nan, restorer.method.hu_range[1] + 1000
        wanted_hu = blend.mix(restorer.candidates(slices_hu, blend.schedule, blend.alignment))
        found_hu = network(slices_hu)[:, 0]
        errors_hu = (found_hu - wanted_hu).abs().where(~(found_hu.isnan() & wanted_hu.isnan()), 0)
        if not (error_hu := float(errors_hu.max())) <= TOLERANCE_HU:
            raise FedctError(
                f"The exported graph differs from the model by {error_hu:.3g} HU, where {TOLERANCE_HU} is "
                f"allowed, so no bundle was written. Try another version of torch than {torch.__version__}."
            )
        largest_hu = max(largest_hu, error_hu)
    return largest_hu
