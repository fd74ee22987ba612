"""Every example runs: the README, each page of the manual, the docstrings and the notebooks."""

import doctest
import itertools
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
EXAMPLE = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)
CODE_BLOCK = re.compile(r"^```.*?^```", re.DOTALL | re.MULTILINE)
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def skip_without_extras(source):
    for extra in ("numpyro", "pymc", "arviz"):
        if extra in source:
            pytest.importorskip(extra)


def collect_anchors(page):
    """Return GitHub's slug for each heading. Repeated slugs get the suffixes -1, -2, ..."""
    text, anchors = CODE_BLOCK.sub("", page.read_text()), set()
    for heading in re.findall(r"^#{1,6} +(.+?)(?: +#+)? *$", text, re.MULTILINE):
        title = re.sub(r"\[(.*?)\]\(.*?\)", r"\1", heading)
        slug = re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-")
        candidates = (f"{slug}-{index}" if index else slug for index in itertools.count())
        anchors.add(next(candidate for candidate in candidates if candidate not in anchors))
    return anchors


@pytest.mark.slow
@pytest.mark.parametrize(
    "page", [p for p in PAGES if EXAMPLE.search(p.read_text())], ids=lambda p: p.name
)
def test_page_examples_run(page, tmp_path, monkeypatch):
    source = "\n".join(EXAMPLE.findall(page.read_text()))
    skip_without_extras(source)
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.setenv("MPLBACKEND", "agg")
    subprocess.run([sys.executable, "-c", source], cwd=tmp_path, check=True)


@pytest.mark.parametrize("page", PAGES, ids=lambda p: p.name)
def test_links_and_anchors_resolve(page):
    def is_resolvable(link):
        relative_path, _, anchor = link.partition("#")
        target = page.parent / relative_path if relative_path else page
        return target.exists() and (not anchor or anchor in collect_anchors(target))

    links = re.findall(r"\]\((?!https?:)([^)]+)", page.read_text())
    assert [link for link in links if not is_resolvable(link)] == []


@pytest.mark.slow
@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda p: p.stem)
def test_notebook_runs(path, tmp_path, monkeypatch):
    pytest.importorskip("nbclient")
    skip_without_extras(path.read_text())
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    script = "import nbclient, nbformat, sys; nbclient.execute(nbformat.read(sys.argv[1], 4))"
    subprocess.run([sys.executable, "-c", script, path], cwd=tmp_path, check=True)


@pytest.mark.slow
def test_docstring_examples_pass():
    modules = [module for name, module in sys.modules.items() if name.startswith("rhmc_jax.")]
    results = [doctest.testmod(module) for module in modules]
    assert sum(result.attempted for result in results) > 0
    assert not any(result.failed for result in results)
