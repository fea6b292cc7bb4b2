"""The page as a real browser parses it."""

import os
import shutil
import subprocess

import pytest

from orchestrator.telemetry.report import write_report
from tests.report.dom import parse, points, texts
from tests.report.synthetic import CONFIG, healthy_metrics, sample, write_run

MARKUP = "</script><script>document.title='ran'</script><img src=x>\"'&amp; {{ 7 * 7 }}"
FLAGS = [
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND",
]


@pytest.fixture(scope="module")
def page(tmp_path_factory):
    browser = shutil.which("chromium") or shutil.which("google-chrome")
    if browser is None:
        if os.environ.get("PARLEY_REQUIRE_BROWSER"):
            pytest.fail("chromium is not on PATH, and PARLEY_REQUIRE_BROWSER is set")
        pytest.skip("needs chromium")
    scratch = tmp_path_factory.mktemp("browser")
    folder = write_run(
        scratch / "<i>run",
        CONFIG | {"policy": {"model": MARKUP}},
        metrics=(line | {'reward/"><img src=x>': 1} for line in healthy_metrics()),
        samples=[sample(1, MARKUP, prompt=MARKUP), sample(40, "a joy")],
        events=[{"step": 3, "kind": "recovery", "role": MARKUP, "message": MARKUP}],
    )
    as_root = ["--no-sandbox"] if os.geteuid() == 0 else []
    command = [browser, *FLAGS, *as_root, f"--user-data-dir={scratch / 'profile'}", "--dump-dom"]
    url = write_report([folder]).as_uri()
    return parse(subprocess.check_output([*command, url], encoding="utf-8", timeout=120))


def test_markup_in_a_runs_text_shows_as_text(page):
    assert texts(page, ".//*[@class='response']") == [MARKUP, "a joy"]
    assert texts(page, ".//*[@class='message']") == [MARKUP]
    assert texts(page, "head/title") == ["<i>run · Parley"]
    assert not {element.tag for element in page.iter()} & {"script", "img"}


def test_the_rise_in_reward_is_drawn_with_nothing_fetched(page):
    ((first, *_, last),) = points(page, "reward/mean")
    assert last[0] > first[0]
    assert last[1] < first[1] - 50
    links = [e.get(name) for e in page.iter() for name in ("src", "href") if e.get(name)]
    assert all(link.startswith("#") for link in links)
    assert "url(" not in page.find("head/style").text
