"""`fedct pacs`."""

from dataclasses import fields
from typing import Any

import click

from fedct.cli.options import (
    calibration_option,
    device_option,
    method_option,
    model_option,
    precision_option,
    sampling_steps_option,
    site_option,
)
from fedct.cli.output import PATH


@click.group("pacs")
def command() -> None:
    """Denoise as a DICOM node."""


@command.command()
@click.option("--port", type=int, required=True, help="The port to listen on.")
@click.option("--forward", required=True, metavar="AET@HOST:PORT", help="Where the denoised series go.")
@click.option("--host", default="127.0.0.1", show_default=True, help="The address to listen on.")
@click.option("--aet", "title", default="FEDCT", show_default=True, help="This service's AE title.")
@click.option(
    "--allow", multiple=True, metavar="AET[@ADDRESS]", help="A caller that may send; needed beyond loopback."
)
@click.option("--wait", "wait_s", default=5.0, show_default=True, help="Seconds of quiet that end a series.")
@click.option("--keep-days", default=7.0, show_default=True, help="How long received images are kept.")
@click.option("--tls-cert", type=PATH, help="Receive over TLS, with this certificate.")
@click.option("--tls-key", type=PATH, help="That certificate's key.")
@click.option("--tls-ca", type=PATH, help="Admit only callers whose certificate this CA has signed.")
@click.option("--forward-ca", type=PATH, help="Forward over TLS, trusting this CA.")
@site_option
@method_option
@model_option
@calibration_option
@sampling_steps_option
@precision_option
@device_option
def serve(**options: Any) -> None:
    """Receive CT series, denoise them and forward the results, until stopped."""
    from fedct.pacs.settings import Destination, PacsSettings

    settings = PacsSettings(**{field.name: options.pop(field.name) for field in fields(PacsSettings)})
    Destination.parse(settings.forward)  # before the slow imports

    from fedct.pacs import service

    try:
        service.serve(settings, **options)
    except KeyboardInterrupt:
        click.echo("\nStopped. The same command goes on with what was received.", err=True)
