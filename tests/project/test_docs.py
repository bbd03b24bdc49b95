"""The examples in the docs run.

Each page gets a fresh home. A Python block whose first line is `# dags/name.py`, or another such path, is saved there.
Any other `python` block is run as a script, and each `sh` block by a shell. Other kinds of block are only shown.
"""

import os
import re
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
PAGES = sorted([ROOT / "README.md", *(ROOT / "docs").glob("*.md")])


def blocks(page):
    return re.findall(r"^```(python|sh)\n(.*?)^```$", page.read_text(), re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page)], ids=lambda page: page.name)
def test_examples_run(home, page):
    home.env["PATH"] = os.pathsep.join([os.path.dirname(sys.executable), home.env["PATH"]])
    for kind, text in blocks(page):
        if kind == "sh":
            done = home.run("bash", "-euo", "pipefail", "-c", text, status=None)
        elif path := re.match(r"# ([\w/]+\.py)\n", text):
            home.write(path[1], text)
            continue
        else:
            done = home.run(sys.executable, str(home.write("example.py", text)), status=None)
        assert done.returncode == 0, f"{text}\n{done.stdout}\n{done.stderr}"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
