"""The manual names everything that is public, and its links lead somewhere."""

import dataclasses
import inspect
import re

import pytest
import typer

import tftrt_ext
from tests.support import ROOT
from tftrt_ext import trt_convert
from tftrt_ext_cli.main import app

PAGES = [*ROOT.glob("*.md"), *sorted(ROOT.glob("docs/*.md"))]


def prose(file):
    return re.sub(r"```.*?```", "", file.read_text("utf-8"), flags=re.DOTALL)


def code_words(page):
    """What stands between backticks."""
    text = prose(ROOT / "docs" / page)
    return set(re.findall(r"[\w+-]+", " ".join(re.findall(r"`([^`]+)`", text))))


def test_the_reference_has_every_name_and_argument():
    converter = tftrt_ext.TrtGraphConverterV2
    methods = [name for name in vars(converter) if not name.startswith("_")]
    names = {*tftrt_ext.__all__, *trt_convert.__all__, *methods}
    names |= {field.name for field in dataclasses.fields(tftrt_ext.NodeStats)}
    names |= set(tftrt_ext.supported_profile_strategies())
    for method in ("__init__", *methods):
        names |= set(inspect.signature(getattr(converter, method)).parameters) - {"self"}
    assert not names - code_words("api.md")


def test_the_page_on_the_command_line_has_every_command_and_flag():
    words = code_words("cli.md")
    for name, command in typer.main.get_command(app).commands.items():
        flags = [p.secondary_opts or p.opts for p in command.params if p.opts[0].startswith("--")]
        assert not {name, *(spellings[0] for spellings in flags)} - words


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_and_headings(page):
    for name, anchor in re.findall(r"\]\(([^):#]*)#?([\w-]*)\)", prose(page)):
        target = page.parent / name if name else page
        assert target.exists(), name
        if anchor:
            headings = re.findall(r"^#+ (.*)", prose(target), re.MULTILINE)
            slugs = [re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings]
            assert anchor in slugs, f"{name}#{anchor}"
