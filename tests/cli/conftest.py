import json

import numpy as np
import pytest
from typer.testing import CliRunner

from tests import nets
from tftrt_ext_cli.main import app


class Cli:
    """Runs the command in this process. An exception, which would be a traceback, propagates."""

    keeps_slower = True
    """On a GPU, models as small as the tests' would lose their engines to the race."""

    def __call__(self, *arguments, status=0):
        if arguments[0] == "convert" and self.keeps_slower and "--never-slower" not in arguments:
            arguments = (*arguments[:1], "--keep-slower", *arguments[1:])
        result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
        assert result.exit_code == status, result.stdout + result.stderr
        return result

    def json(self, *arguments, status=0):
        return json.loads(self(*arguments, "--json", status=status).stdout)

    def error(self, *arguments):
        result = self(*arguments, status=2)
        lines = result.stderr[result.stderr.index("error: ") :].splitlines()
        assert len(lines) <= 2 and not result.stdout
        return " ".join(lines)


@pytest.fixture(scope="session")
def cli():
    return Cli()


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    nets.save_convnet(folder / "whole")
    nets.save_convnet(folder / "split", middle=nets.unsupported)
    np.save(folder / "images.npy", nets.images(40, 16))
    return folder
