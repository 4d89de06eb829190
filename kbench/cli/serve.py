"""`kbench serve`."""

from pathlib import Path

import click

from kbench.cli.timing_options import device_option
from kbench.imports import require_extra
from kbench.serving.access import key_for_binding


@click.command()
@click.option("--config-file", type=click.Path(path_type=Path), required=True, help="YAML that lists the endpoints.")
@click.option("--host", default="127.0.0.1", help="Where to listen. Any address but loopback needs an API key.")
@click.option("--port", type=click.IntRange(0, 65535), default=5543, help="The port to listen on; 0 picks a free one.")
@click.option("--api-key", envvar="KBENCH_API_KEY", show_envvar=True, help="A bearer token that callers must send.")
@device_option
def command(config_file: Path, host: str, port: int, api_key: str | None, device: str | None) -> None:
    """Serve models over HTTP, each with a route that benchmarks it in place."""
    api_key = key_for_binding(host, api_key)
    require_extra("serving", "fastapi", "PIL", "uvicorn", "yaml")
    from kbench.serving.config import read_config

    config = read_config(config_file)
    from kbench.serving.server import serve

    serve(config, host, port, api_key, device, click.echo)
