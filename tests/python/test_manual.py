"""The manual's links, and the code that writes its tables."""

import importlib.util
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", x.lower()).replace(" ", "-") for x in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_each_link_leads_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
        target = page.parent / path if path else page
        assert target.exists()
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


@pytest.fixture
def figures(tmp_path):
    spec = importlib.util.spec_from_file_location("figures", ROOT / "bench/figures.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    module.ROOT = tmp_path
    return module


def test_a_table_has_the_median_of_the_rounds_and_the_widest_spread(figures):
    gain, loss = figures.gain([4, 6, 5], [2, 2, 2]), figures.gain([1, 1, 1], [2, 2, 4])
    rows = [["a", gain, loss], ["mean", figures.mean_of([gain, loss]), ""]]
    assert figures.table("Caption.", ["Case", "x", "y"], rows).splitlines() == [
        "Caption.",
        "",
        "| Case | x | y | Spread |",
        "|---|--:|--:|--:|",
        "| a | 2.50 | 0.50 | ±50% |",
        "| mean | 1.12 |  | ±29% |",
    ]


def test_publishing_replaces_one_table_or_nothing(figures, tmp_path):
    page = tmp_path / "page.md"
    page.write_text("before\n<!--a-->\nold\n<!--/a-->\n<!--b-->\nafter")
    figures.publish("a", "new", page.name)
    with pytest.raises(SystemExit, match="<!--/b-->"):
        figures.publish("b", "lost", page.name)
    assert page.read_text() == "before\n<!--a-->\nnew\n<!--/a-->\n<!--b-->\nafter"
