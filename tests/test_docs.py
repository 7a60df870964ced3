"""What the docs point to exists: pages, headings, source files and tests."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
GUIDE = [ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/dev/*.md"))]
PACKAGES = [ROOT / "src/kvrelay", ROOT / "services/router/kvrelay_router", *ROOT.glob("services/*")]


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    broken = []
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(f"{path}#{anchor}")
    assert not broken


@pytest.mark.parametrize("page", GUIDE, ids=lambda page: page.name)
def test_the_guide_names_real_files_and_tests(page):
    paths = re.findall(r"`((?:\w+/)+(?:\w+\.\w+)?)`", prose(page))
    chart = ROOT / "deploy/helm/kvrelay"
    missing = [p for p in paths if not any((top / p).exists() for top in (ROOT, chart, *PACKAGES))]
    tests = "\n".join(f"{file.name}\n{file.read_text()}" for file in ROOT.glob("tests/**/*.py"))
    known = set(re.findall(r"\btest_\w+(?:\.py)?", tests))
    missing += set(re.findall(r"`(test_\w+(?:\.py)?)`", prose(page))) - known
    assert not missing
