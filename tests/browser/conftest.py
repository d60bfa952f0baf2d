import pytest
from playwright.sync_api import sync_playwright

from tests.browser.lab import jupyter_lab, launch_chromium, launch_firefox, new_page


def pytest_generate_tests(metafunc):
    wanted = metafunc.config.getoption("firefox")
    is_main = metafunc.definition.get_closest_marker("also_firefox")
    if "page" in metafunc.fixturenames and (wanted == "all" or (wanted and is_main)):
        metafunc.parametrize("page", ["chromium", "firefox"], indirect=True)


# Playwright keeps an event loop running on this thread, so it must end with this folder's tests.
@pytest.fixture(scope="package")
def playwright():
    with sync_playwright() as playwright:
        yield playwright


@pytest.fixture(scope="package")
def browser(playwright):
    with launch_chromium(playwright) as browser:
        yield browser


@pytest.fixture(scope="package")
def firefox(playwright):
    with launch_firefox(playwright) as browser:
        yield browser


@pytest.fixture(scope="session")
def lab(tmp_path_factory):
    with jupyter_lab(tmp_path_factory.mktemp("lab")) as lab:
        yield lab


@pytest.fixture
def page(request):
    in_firefox = getattr(request, "param", None) == "firefox"
    with new_page(request.getfixturevalue("firefox" if in_firefox else "browser")) as page:
        yield page
        assert not [error for error in page.errors if "jitviz-views.js" in error]


@pytest.fixture
def notebook(lab, page):
    """A notebook with a fresh kernel, in which `np` and `jv` are imported and the magics loaded."""
    first_cell = "import numpy as np\nimport jitviz as jv\n%load_ext jitviz"
    with lab.notebook(page, [first_cell]) as notebook:
        notebook.run(0)
        yield notebook


@pytest.fixture
def show_offline(page, tmp_path):
    """Opens an object's view as an offline page, which is much quicker than a notebook."""
    from jitviz.views import feed_of, stored

    def show(obj, **options):
        path = tmp_path / "view.html"
        path.write_text(stored.page(feed_of(obj, **options), "view"), encoding="utf-8")
        page.goto(path.as_uri())
        return page.locator(".jv-root").first

    return show
