"""The notebooks that treat widgets differently from Jupyter."""

import sys


def in_marimo() -> bool:
    """There a widget lasts only until the cell that made it runs again."""
    marimo = sys.modules.get("marimo")
    return marimo is not None and marimo.running_in_notebook()


def can_share_code() -> bool:
    """Whether a widget can get its code from another. In Colab each output is a page of its own."""
    return not in_marimo() and "google.colab.output" not in sys.modules
