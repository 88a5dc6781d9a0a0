"""The Markdown files link only to what exists, and quote only messages that the source has."""

import ast
import re
from functools import cache
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md"), *ROOT.glob("examples/**/*.md")])


def _prose(page):
    return re.sub(r"(?ms)^ *```.*?^ *```", "", page.read_text())


@cache
def _anchors(page):
    """Return the anchors that GitHub gives the headings. It numbers a repeated one."""
    headings = re.findall(r"(?m)^#+ (.*)", _prose(page))
    slugs = [re.sub(r"[^\w\- ]", "", each.lower()).replace(" ", "-") for each in headings]
    repeats = [slugs[:index].count(slug) for index, slug in enumerate(slugs)]
    return {f"{slug}-{n}" if n else slug for slug, n in zip(slugs, repeats, strict=True)}


def _links(page):
    for link in re.findall(r"\]\(([^)\s]+)\)", re.sub(r"`[^`\n]*`", "", _prose(page))):
        if "://" not in link:
            path, _, anchor = link.partition("#")
            yield link, (page.parent / path).resolve() if path else page.resolve(), anchor


def _broken_links(page):
    return [
        link
        for link, target, anchor in _links(page)
        if not target.exists() or (anchor and anchor not in _anchors(target))
    ]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_every_link_and_anchor_resolves(page):
    assert _broken_links(page) == []


def test_a_missing_file_or_heading_is_found(tmp_path):
    (page := tmp_path / "a.md").write_text(
        "# The `a/b` case\n# Twice\n# Twice\n```sh\n# comment\n```\n"
        "[1](#the-ab-case) [2](a.md#twice-1) [`3`](b.md) [4](a.md#comment)\n"
    )
    assert _broken_links(page) == ["b.md", "a.md#comment"]


def test_the_readme_links_to_every_operators_page():
    linked = {target for _, target, _ in _links(ROOT / "README.md")}
    assert {page.resolve() for page in ROOT.glob("docs/*.md")} - linked == set()


def _source_strings():
    """Yield the product's strings, except docstrings, with `…` for what an f-string fills in."""
    for package in "ascend_overlay", "version_gates":
        for file in (ROOT / package).rglob("*.py"):
            docstrings = set()
            for node in ast.walk(ast.parse(file.read_text())):
                if isinstance(node, ast.Expr):
                    docstrings.add(node.value)
                elif isinstance(node, ast.JoinedStr):
                    yield "".join(x.value if type(x) is ast.Constant else "…" for x in node.values)
                elif isinstance(node, ast.Constant) and node not in docstrings:
                    yield str(node.value)


def test_each_message_of_the_errors_page_is_in_the_source():
    quoted = re.findall(r"(?m)^\| `([^`]+)` \|", (ROOT / "docs" / "errors.md").read_text())
    source = "\n".join(_source_strings())
    patterns = {each: ".+".join(map(re.escape, each.strip("…").split("…"))) for each in quoted}
    assert len(quoted) > 40
    assert [each for each, pattern in patterns.items() if not re.search(pattern, source)] == []
