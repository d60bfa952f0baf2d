import ipywidgets
import pytest
from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

from tests.views.pictures import Picture


@pytest.fixture
def draw(tmp_path):
    def draw(trace, **options):
        trace.to_svg(tmp_path / "graph.svg", **options)
        return Picture((tmp_path / "graph.svg").read_bytes())

    return draw


@pytest.fixture
def shell(tmp_path):
    """An IPython shell in this process. `shell.outputs` holds the MIME bundles it displayed."""
    config = Config({"HistoryManager": {"enabled": False}})
    shell = InteractiveShell.instance(config=config, ipython_dir=str(tmp_path))
    shell.outputs = []
    shell.display_pub.publish = lambda data, **_: shell.outputs.append(data)
    shell.run_cell("import numpy as np\nimport jitviz as jv\n%load_ext jitviz", store_history=True)
    yield shell
    ipywidgets.Widget.close_all()
    shell.restore_sys_module_state()
    InteractiveShell.clear_instance()
