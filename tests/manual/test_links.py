"""Every link in the manual, and every page that the source names, leads somewhere."""

import re
from collections import Counter
from functools import cache
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]
INDEX = ROOT / "docs" / "README.md"
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]


@cache
def tokens(page):
    return MarkdownIt().enable("table").parse(page.read_text())


def anchors(page):
    """As GitHub makes them from the headings."""
    seen = Counter()
    for opening, heading in zip(tokens(page), tokens(page)[1:], strict=False):
        if opening.type == "heading_open":
            text = "".join(each.content for each in heading.children)
            anchor = re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-")
            yield f"{anchor}-{seen[anchor]}" if seen[anchor] else anchor
            seen[anchor] += 1


def links(page):
    targets = [each.attrGet("href") or each.attrGet("src") for token in tokens(page) for each in token.children or []]
    return [target for target in targets if target and "://" not in target]


def leads_somewhere(page, link):
    path, _, anchor = link.partition("#")
    target = (page.parent / path).resolve() if path else page
    return target.exists() and (not anchor or anchor in anchors(target))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    assert [link for link in links(page) if not leads_somewhere(page, link)] == []


def test_a_wrong_link_is_noticed(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "# Phi-3's `auto`\n## Twice\n## Twice\n```sh\n# code\n[no link](code.md)\n```\n"
        "[a](#phi-3s-auto) [b](page.md#twice-1) [c](#code) ![d](gone.svg)\n\n| A |\n|---|\n| [e](gone.md) |\n"
    )
    assert [link for link in links(page) if not leads_somewhere(page, link)] == ["#code", "gone.svg", "gone.md"]


def test_the_index_lists_every_page():
    assert {(INDEX.parent / link).resolve() for link in links(INDEX)} | {INDEX} == {page.resolve() for page in PAGES}


def test_pages_that_the_source_names_exist():
    folders = [ROOT / name for name in ("paddle_infer", "custom_ops", "examples", "tools", "tests")]
    files = [file for folder in folders for file in folder.rglob("*") if file.suffix in (".py", ".h", ".cc", ".cu")]
    named = {
        (str(file.relative_to(ROOT)), link)
        for file in files
        if "frozen" not in file.parts  # What a release wrote is never edited.
        for link in re.findall(r"\bdocs/[\w/-]+\.md(?:#[\w-]+)?", file.read_text())
    }
    assert named and [(file, link) for file, link in named if not leads_somewhere(PAGES[0], link)] == []
