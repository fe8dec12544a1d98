from dataclasses import asdict
from typing import Any

import click

from fedct.cli.options import cohort_option, device_option, epsilon_option, method_option, model_path
from fedct.cli.output import PATH, json_option, progress_display, show, table


@click.command("train")
@click.option("--data", type=PATH, required=True, help="A folder of CT series: routine scans, pairs or both.")
@click.option("-o", "--output", type=PATH, required=True, help="The model file to write.")
@method_option
@click.option("--preset", help="paper, compact or tiny.  [default: compact]")
@click.option("--steps", type=int, help="Training steps; by default the preset's.")
@click.option(
    "--init", type=model_path, metavar="PATH", help="Start from this model file, or from 'starter'."
)
@click.option(
    "--dose", "dose_fraction", type=float, help="Dose to simulate for routine scans.  [default: 0.25]"
)
@click.option("--seed", type=int, help="[default: 0]")
@epsilon_option
@click.option("--site", help="With --epsilon: whose ledger pays; by default the only site's.")
@cohort_option
@click.option("--config", type=PATH, help="A YAML file of further settings.")
@device_option
@json_option
def command(as_json: bool, **options: Any) -> None:
    """Train a model at one site, without a server."""
    from fedct.workflows.train import train

    with progress_display() as progress:
        result = train(**options, progress=progress)
    lines = [f"Wrote {result.model} after {result.steps} steps in {result.training_s:.0f} s."]
    if spent := result.privacy:
        lines.append(
            f"It cost epsilon {spent.study_epsilon:.3g} for each {spent.unit}, at delta {spent.delta:g}; "
            f"the cohort has spent {spent.epsilon:.3g}. That covers the model file, not these lines."
        )
    if scores := result.scores:
        rows = [
            [name, f"{one.psnr:.2f}", f"{one.ssim:.4f}", f"{one.rmse:.1f}"]
            for name, one in (("input", scores.input), ("model", scores.restored))
        ]
        lines.append(
            f"Held-out patients: {scores.patients}. Window [{scores.window_hu[0]:g}, {scores.window_hu[1]:g}] HU."
        )
        lines.append(table([["", "PSNR dB", "SSIM", "RMSE HU"], *rows]))
    else:
        lines.append("No patient was held out, so there are no scores.")
    show(asdict(result) | {"epsilon": result.privacy and result.privacy.epsilon}, "\n".join(lines), as_json)
