import shlex
from dataclasses import asdict
from typing import Any

import click

from fedct.cli.options import method_option
from fedct.cli.output import PATH, json_option, progress_display, show, table


@click.command("demo")
@click.option("--data", type=PATH, help="One folder of CT scans per site.  [default: generated patients]")
@click.option(
    "-o", "--output", "--out", "out", type=PATH, help="A new folder for the results.  [default: fedct-demo]"
)
@method_option
@click.option("--preset", default="compact", show_default=True, help="paper, compact or tiny.")
@click.option("--rounds", type=int, help="By default the preset's, and fewer for generated patients.")
@click.option("--strategy", help="median, fedavg, fedprox or nesterov.  [default: median]")
@click.option(
    "--compare", is_flag=True, help="Also train each site alone, and compare. It takes twice as long."
)
@json_option
def command(as_json: bool, **options: Any) -> None:
    """Run a whole study on this machine."""
    from fedct.demo.study import run_demo

    with progress_display() as progress:
        demo = run_demo(**options, progress=progress)
    rows = [
        [
            name if site.protocol_matched else f"{name} *",
            f"{site.dose:.0%}" if site.dose else "CBCT",
            site.patients,
            *(f"{psnr:.2f}" for psnr in (site.input_psnr, site.global_psnr, site.calibrated_psnr)),
        ]
        for name, site in demo.sites.items()
    ]
    lines = [
        f"\nPSNR in dB on held-out patients, window [{demo.window_hu[0]:g}, {demo.window_hu[1]:g}] HU",
        table([["site", "dose", "patients", "input", "federated", "calibrated"], *rows]),
    ]
    if not all(site.protocol_matched for site in demo.sites.values()):
        lines.append("* calibrated on another scanner protocol than the scored patients'")
    lines += [
        f"\nPicture   {demo.picture}",
        *(f"Denoised  {site.denoised}" for site in demo.sites.values()),
        f"Model     {demo.model}",
        *([f"Compared  {demo.comparison}"] if demo.comparison else []),
        f"MLflow    FEDCT_HOME={shlex.quote(str(demo.home))} fedct ui",
    ]
    show(asdict(demo), "\n".join(lines), as_json)
