"""The `duolane` command."""

import sys

import typer

from duolane.models.errors import DuolaneError
from duolane.server.cli.bench import bench, simulate
from duolane.server.cli.devices import devices
from duolane.server.cli.fpga import fpga
from duolane.server.cli.inspect import inspect
from duolane.server.cli.push import push
from duolane.server.cli.quantize import quantize
from duolane.server.cli.serve import serve

app = typer.Typer(
    help="An inference server for ONNX models that schedules each request by its deadline.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for command in (serve, push, quantize, devices, inspect, bench, simulate):
    app.command()(command)
app.add_typer(fpga, name="fpga")


def main() -> None:
    try:
        app()
    except DuolaneError as error:
        sys.exit(f"duolane: {error}")
