"""The manual's commands and links."""

import re
import runpy
import shlex
import sys
from pathlib import Path

import pytest

from tests import samples
from topwork.finetune.core import hub
from topwork.finetune.training.schedule import Schedule
from topwork.service.cli import main
from topwork.service.cli.commands import app
from topwork.service.registry import METHODS

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
RUN_IN_ORDER = ["text", "images", "tables", "report", "evaluate", "batch"]


def blocks_in(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


def commands_in(page):
    lines = "".join(blocks_in(page, "sh")).replace("\\\n", "").splitlines()
    return [shlex.split(line, comments=True) for line in lines]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_every_command_parses_and_every_link_leads_somewhere(page):
    for words in commands_in(page):
        if "topwork" in words:
            app.parse_args(words[words.index("topwork") + 1 :], exit_on_error=False)
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / (file or page.name)
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8").lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings], file


def test_the_pages_of_the_jobs_run_as_written(tmp_path, monkeypatch, tiny_text_backbone):
    """With small backbones in the place of the catalogue's, and early stopping at its earliest."""
    monkeypatch.setattr(Schedule, "is_enough", lambda *_: True)
    vision, fetch = samples.random_vision_backbone(tmp_path / "vision"), hub.fetch
    monkeypatch.setattr(
        hub,
        "fetch",
        lambda name, weights: fetch(
            vision if "dinov2" in name else tiny_text_backbone, weights=weights
        ),
    )
    monkeypatch.chdir(tmp_path)
    Path("examples").symlink_to(ROOT / "examples")
    for name in RUN_IN_ORDER:
        for program, *arguments in commands_in(ROOT / "docs" / f"{name}.md"):
            if program == "topwork":
                assert main(arguments) == 0, arguments
            else:
                monkeypatch.setattr(sys, "argv", arguments)
                runpy.run_path(arguments[0], run_name="__main__")
    exec(blocks_in(ROOT / "docs/python.md", "python")[0], {})


def test_the_table_of_options_is_up_to_date():
    script = runpy.run_path(ROOT / "docs/write_options.py")
    assert script["page"]() == script["PAGE"].read_text(encoding="utf-8")


def test_the_index_lists_every_page():
    index = (ROOT / "docs/README.md").read_text(encoding="utf-8")
    assert [page.name for page in ROOT.glob("docs/*.md") if f"{page.name})" not in index] == []


def test_every_method_is_described():
    page = (ROOT / "docs/methods.md").read_text(encoding="utf-8")
    assert [name for name in METHODS if f"**`{name}`**" not in page] == []


def test_the_traced_functions_are_where_the_architecture_says():
    page = (ROOT / "docs/architecture.md").read_text(encoding="utf-8")
    steps = re.findall(r"`(\S+\.py)`: `(\w+)`", page)
    assert steps
    for file, function in steps:
        path = ROOT / file if (ROOT / file).exists() else ROOT / "service" / file
        assert f"def {function}(" in path.read_text(encoding="utf-8"), file
