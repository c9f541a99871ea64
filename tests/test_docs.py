"""The manual's examples run, its tables match results/, and its links resolve.

The scikit-learn and ONNX examples run in test_estimator.py and test_onnx.py.
"""

import re

import jax
import pytest
from support import ROOT

from scripts import doc_tables

PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").glob("*.md"))]
parametrize_pages = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def split_sections(text):
    """Map each second-level heading to the text of its section."""
    _, *chunks = re.split(r"^## (.*)\n", text, flags=re.M)
    return dict(zip(chunks[::2], chunks[1::2], strict=True))


@pytest.mark.parametrize(
    ("section", "example_count"),
    [("Training and prediction", 4), ("Heads", 5), ("Training steps", 1)],
)
def test_api_examples_run(section, example_count):
    text = split_sections((ROOT / "docs" / "api.md").read_text("utf-8"))[section]
    examples = re.findall(r"```python\n(.*?)```", text, re.S)
    assert len(examples) == example_count
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        exec("\n".join(examples), {"__name__": "examples"})


@parametrize_pages
def test_page_tables_match_results(page):
    text = page.read_text("utf-8")
    assert doc_tables.render_tables(text) == text, "run bin/measure docs"


def test_every_generated_table_appears_once():
    text = "".join(page.read_text("utf-8") for page in PAGES)
    assert sorted(re.findall(r"<!-- table (\S+) -->\n", text)) == sorted(doc_tables.TABLES)


@parametrize_pages
def test_page_links_resolve(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text("utf-8"), re.M)
            anchors = [re.sub(r"[^\w -]", "", x).lower().replace(" ", "-") for x in headings]
            assert anchor in anchors, f"{target}#{anchor}"
