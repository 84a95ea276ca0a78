"""Checks that every relative link and anchor in the Markdown pages resolves."""

import re
from collections import Counter
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").rglob("*.md"))]

CODE_BLOCK = re.compile(r"^ *```.*?^ *```", re.DOTALL | re.MULTILINE)
INLINE_CODE = re.compile(r"`[^`\n]*`")
HEADING = re.compile(r"^#{1,6} +(.+?) *$", re.MULTILINE)
MARKDOWN_TARGET = re.compile(r"\]\(([^)\s]+)[^)]*\)")
HTML_TARGET = re.compile(r'(?:href|src)="([^"]+)"')


def prose_of(page):
    return CODE_BLOCK.sub("", page.read_text("utf-8"))


def anchors_of(page):
    """Returns the anchors that GitHub gives the page's headings. A repeated one is numbered."""
    anchors = set()
    times_seen = Counter()
    for heading in HEADING.findall(prose_of(page)):
        title = MARKDOWN_TARGET.sub("", heading).lower()
        slug = re.sub(r"[^\w\- ]", "", title).replace(" ", "-")
        anchors.add(f"{slug}-{times_seen[slug]}" if times_seen[slug] else slug)
        times_seen[slug] += 1
    return anchors


def resolves(page, link):
    """A link to another site counts as resolved, since the test has no network."""
    url = urlsplit(link)
    if url.scheme or url.netloc:
        return True
    target = page.parent / unquote(url.path) if url.path else page
    if not target.exists():
        return False
    if url.fragment and target.suffix == ".md":
        return unquote(url.fragment) in anchors_of(target)
    return True


def broken_links(page):
    prose = INLINE_CODE.sub("", prose_of(page))
    links = MARKDOWN_TARGET.findall(prose) + HTML_TARGET.findall(prose)
    return [link for link in links if not resolves(page, link)]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_every_relative_link_and_anchor_resolves(page):
    assert broken_links(page) == []


def test_the_link_check_reports_missing_files_and_anchors_and_ignores_code(tmp_path):
    (tmp_path / "other.md").write_text("# A rank's `share`\n## Same\n## Same\n```\n# code\n```\n")
    page = tmp_path / "page.md"
    page.write_text(
        "# Top\n"
        "[a](#top) [`b`](other.md#a-ranks-share) [c](other.md#same-1) [d](https://example.com)\n"
        "`[e](inline.md)`\n"
        "```\n[f](fenced.md)\n```\n"
        '[g](gone.md) [h](other.md#code) [i](#bottom) <img src="gone.png">\n'
    )
    assert broken_links(page) == ["gone.md", "other.md#code", "#bottom", "gone.png"]
