"""The folders are the stages, and imports point one way."""

from importlinter import cli

from tests.support import ROOT


def test_imports_point_one_way():
    config = str(ROOT / "pyproject.toml")
    assert cli.lint_imports(config_filename=config, no_cache=True) == cli.EXIT_STATUS_SUCCESS


def test_few_modules_stand_outside_a_stage():
    assert len(list(ROOT.glob("tftrt_ext/*.py"))) <= 6
