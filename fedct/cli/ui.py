"""fedct ui: the studies' scores in a browser."""

import sys
from contextlib import suppress

import click

from fedct.errors import InputError


@click.command("ui")
@click.option(
    "--port", type=click.IntRange(0, 65535), default=5000, show_default=True, help="0 takes a free one."
)
@click.option("--host", default="127.0.0.1", show_default=True, help="For containers: the page has no login.")
@click.option("--store", metavar="URI", help="MLflow's database, in place of this machine's SQLite file.")
@click.option("--no-browser", is_flag=True, help="Print the page's address without opening it.")
def command(port: int, host: str, store: str | None, no_browser: bool) -> None:
    """Open MLflow's page on this machine's studies."""
    import socket
    from ipaddress import ip_address

    from fedct.federation.results_page import serve_results
    from fedct.federation.server_folder import ServerFolder
    from fedct.federation.server_status import tracking_location
    from fedct.tracking import store_uri

    if store is None and (location := tracking_location()) != store_uri(ServerFolder.under().tracking_store):
        click.echo(f"The current study logs to {location}, not to this machine's store.", err=True)

    def announce(url: str) -> None:
        click.echo(url)
        audience = (
            "this machine only"
            if ip_address(listener.getsockname()[0]).is_loopback
            else "all who can reach it"
        )
        click.echo(f"The page is read-only, and open to {audience}. Press Ctrl+C to stop.", err=True)
        if sys.stdout.isatty() and not no_browser:
            click.launch(url)

    try:
        listener = socket.create_server((host, port))
    except OSError as error:
        raise InputError(
            f"Cannot use port {port} on {host}: {error.strerror}. Choose another with --port."
        ) from None
    with listener, suppress(KeyboardInterrupt):
        serve_results(listener, announce, store)
