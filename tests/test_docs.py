import re
from pathlib import Path

import pytest

from tools import table

ROOT = Path(__file__).parents[1]


@pytest.mark.parametrize("path", table.find_pages(), ids=lambda path: str(path.relative_to(ROOT)))
def test_a_page_shows_the_committed_runs(path):
    page = path.read_text("utf-8")
    assert page == table.refresh_page(page), "run: make docs"


def test_the_paper_page_names_tests_that_exist():
    source = "".join(path.read_text("utf-8") for path in (ROOT / "tests").glob("test_*.py"))
    named = re.findall(r"`(test_\w+)`", (ROOT / "docs/paper.md").read_text("utf-8"))
    assert named and not [name for name in named if f"def {name}(" not in source]
