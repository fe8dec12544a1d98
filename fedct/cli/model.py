from dataclasses import asdict
from pathlib import Path

import click

from fedct.cli.options import model_path, sampling_steps_option
from fedct.cli.output import PATH, json_option, show


@click.group("model")
def command() -> None:
    """Inspect, import and export model files."""


@command.command()
@click.argument("model", type=model_path)
@json_option
def info(model: Path, as_json: bool) -> None:
    """Check a model file, and show its settings and how it was trained."""
    import yaml

    from fedct.workflows.models import model_info

    result = {**asdict(model_info(model)), "model": str(model)}
    show(result, yaml.safe_dump(result, sort_keys=False, allow_unicode=True).rstrip(), as_json)


@command.command("import")
@click.argument("checkpoint", type=PATH)
@click.option("-o", "--output", type=PATH, required=True, help="The model file to write.")
@json_option
def import_(checkpoint: Path, output: Path, as_json: bool) -> None:
    """Convert a checkpoint of the CoreDiff authors' program."""
    from fedct.workflows.models import import_model

    result = import_model(checkpoint, output)
    show(asdict(result), f"Wrote {output}: model {result.id}, {result.parameters:,} parameters.", as_json)


@command.command()
@click.argument("model", type=model_path)
@click.option("-o", "--output", type=PATH, required=True, help="A new folder.")
@sampling_steps_option
@click.option("--calibration", type=PATH, help="Build this calibration in. Without it, none is applied.")
@json_option
def export(model: Path, output: Path, steps: int | None, calibration: Path | None, as_json: bool) -> None:
    """Export a MONAI bundle, with a model card. It runs without fedct."""
    from fedct.federation.export import export_model

    result = export_model(model, output, steps=steps, calibration=calibration)
    text = (
        f"Wrote {output}: {result.method} model {result.model_id}, {result.steps} step{'s' * (result.steps > 1)}, "
        f"{'calibrated' if result.calibrated else 'uncalibrated'}. Read {result.card} before you share it."
    )
    show(asdict(result), text, as_json)


@command.command()
@click.argument("model", type=model_path)
@click.option("-o", "--output", type=PATH, required=True, help="A new folder.")
@json_option
def adapters(model: Path, output: Path, as_json: bool) -> None:
    """Export a DiffuCE model's adapters in peft's format."""
    from fedct.workflows.models import export_adapters

    parts = export_adapters(model, output)
    show({"parts": parts}, "\n".join(map(str, parts)), as_json)
