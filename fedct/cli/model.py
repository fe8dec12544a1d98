from dataclasses import asdict
from pathlib import Path

import click

from fedct.cli.output import PATH, json_option, show


@click.group("model")
def command() -> None:
    """Inspect, import and export model files."""


@command.command()
@click.argument("model", type=PATH)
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
@click.argument("model", type=PATH)
@click.option("-o", "--output", type=PATH, required=True, help="A new folder.")
@json_option
def adapters(model: Path, output: Path, as_json: bool) -> None:
    """Export a DiffuCE model's adapters in peft's format."""
    from fedct.workflows.models import export_adapters

    parts = export_adapters(model, output)
    show({"parts": parts}, "\n".join(map(str, parts)), as_json)
