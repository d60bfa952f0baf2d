"""The manual's links lead somewhere, and it names all that is public."""

import re
from importlib import import_module
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]

# A name may join these, and never leave.
PROMISED = {
    "jitviz": """
        Args BackendDebugInfo BackendError FormatError FunctionTracingState Graph JitvizError
        JitvizWarning LoweredModule LoweringError Method Module Node ReplayError ScriptCall Trace
        CompiledFunction NonFiniteError TracingState TrieCache TrieNode Value Watch
        declare_packages fork inspect_compiled last_trace lazy load
        lower mark_step rpc scope show symbolicate testing trace trace_module tracing wait watch
    """,
    "jitviz.lazy": "array counters set_backend",
    "jitviz.lite": "LiteModule from_bytes load",
    "jitviz.lowering": "Backend Executable Kernel Program Run Untranslatable",
    "jitviz.rpc": "CallTimeout Cluster ClusterError ScriptCall connect",
    "jitviz.testing": "assert_matches",
}


def prose_of(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", prose_of(page), flags=re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", re.sub(r"`.*?`", "", prose_of(page))):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        assert not anchor or anchor in anchors_of(target), link


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text()
    assert [page.name for page in PAGES[1:] if f"docs/{page.name}" not in readme] == []


@pytest.mark.parametrize("name", PROMISED)
def test_the_public_names_are_those_promised_and_documented(name):
    module, reference = import_module(name), (ROOT / "docs" / "api.md").read_text()
    assert sorted(module.__all__) == sorted(PROMISED[name].split())
    for member in module.__all__:
        assert getattr(module, member) is not None
        assert re.search(rf"\b{member}\b", reference), member


@pytest.mark.front_end
def test_the_gallerys_script_draws_the_pictures_that_it_shows(tmp_path):
    from examples.gallery import draw_all

    draw_all(tmp_path)
    shown = re.findall(r"images/gallery/(\w+\.svg)", (ROOT / "docs" / "gallery.md").read_text())
    assert sorted(path.name for path in tmp_path.iterdir()) == sorted(shown)
