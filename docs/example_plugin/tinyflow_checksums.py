"""An example plugin: file checksums as an operator, a sensor, a macro and a command."""

import hashlib
from pathlib import Path

from tinyflow import AirflowFailException, BaseOperator, BaseSensorOperator, hookimpl


def sha256(path):
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


class ChecksumOperator(BaseOperator):
    """Returns a file's SHA-256. It fails, without a retry, if that is not the `expected` one."""

    template_fields = ("path", "expected")

    def __init__(self, *, path, expected=None, **kwargs):
        super().__init__(**kwargs)
        self.path, self.expected = path, expected

    def execute(self, context):
        digest = sha256(self.path)
        if self.expected not in (None, digest):
            raise AirflowFailException(f"{self.path} has the checksum {digest}, not {self.expected}.")
        return digest


class ChecksumSensor(BaseSensorOperator):
    """Waits until a file has arrived whole: until it matches the `.sha256` file beside it."""

    template_fields = ("path",)

    def __init__(self, *, path, **kwargs):
        super().__init__(**kwargs)
        self.path = path

    def poke(self, context):
        try:
            return Path(f"{self.path}.sha256").read_text().startswith(sha256(self.path))
        except FileNotFoundError:
            return False


@hookimpl
def tinyflow_operators():
    return [ChecksumOperator]


@hookimpl
def tinyflow_sensors():
    return [ChecksumSensor]


@hookimpl
def tinyflow_macros():
    return {"sha256": sha256}


@hookimpl
def tinyflow_commands():
    import click  # Here, so that a DAG which uses the operator does not wait for it.

    @click.command()
    @click.argument("path", type=click.Path(exists=True, dir_okay=False))
    def checksum(path):
        """Print a file's SHA-256."""
        click.echo(sha256(path))

    return [checksum]
