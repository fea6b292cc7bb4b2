"""What the manual points at exists: its links, commands, options and benchmarks."""

import re
from pathlib import Path

import pytest
from typer.main import get_command

from orchestrator.cli import app

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def prose(page):
    return re.sub(r"(?ms)^```.*?^```", "", page.read_text(encoding="utf-8"))


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", prose(page))
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@each_page
def test_every_link_leads_to_a_file_and_a_heading(page):
    broken = []
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose(page)):
        target = page.parent / name if name else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(f"{name}#{anchor}")
    assert not broken


@each_page
def test_every_command_exists_with_its_options(page):
    commands = get_command(app).commands
    text = page.read_text(encoding="utf-8")
    for name, rest in re.findall(r"(?m)(?:^|`)parley (\w+)([^`#\n]*)", text):
        known = {flag for each in commands[name].params for flag in each.opts + each.secondary_opts}
        assert set(re.findall(r" (--[\w-]+)", rest)) <= known | {"--help"}, f"parley {name}{rest}"


@each_page
def test_every_module_and_test_that_is_named_exists(page):
    text = page.read_text(encoding="utf-8")
    modules = re.findall(r"python -m ((?:benchmarks|tests|orchestrator)[\w.]*\w)", text)
    paths = [module.replace(".", "/") for module in modules]
    paths += re.findall(r"[` ]((?:actors|orchestrator|tests|benchmarks|docker)/[\w/]+)", text)
    missing = [p for p in paths if not (ROOT / p).exists() and not any(ROOT.glob(f"{p}.*"))]
    assert not missing


def test_the_readme_lists_every_page():
    listed = set(re.findall(r"\| .*?\(docs/(\w+\.md)\)", prose(ROOT / "README.md")))
    assert listed == {page.name for page in (ROOT / "docs").glob("*.md")}
