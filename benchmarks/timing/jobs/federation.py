"""What a round costs beyond its training."""

from dataclasses import replace

from timing.rows import Row

_SITES = 3


def rounds(bench):
    sizes = bench.sizes
    runs = [
        bench.call(f"round_overhead:{side}", _SITES, sizes.rounds, sizes.model_mb)
        for side in ("time_fedct", "time_stock")
    ]
    # The process that was measured only watches the study.
    ours, stock = (replace(run, peak_mb=run.found.get("server_peak_mb")) for run in runs)
    yield Row(
        f"Round overhead, {_SITES} sites, {sizes.model_mb:g} MB",
        ours,
        stock,
        "stock Flower",
        least_ratio=5,
        notes=f"The median of {sizes.rounds} rounds; the server's memory",
    )
