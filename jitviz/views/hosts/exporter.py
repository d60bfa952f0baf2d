"""`jupyter nbconvert --to html_jitviz`: HTML whose views need neither a kernel nor the network."""

from base64 import b64encode
from html import escape
from typing import Any

import msgspec
from nbconvert import HTMLExporter
from nbformat import NotebookNode

from jitviz.views.stored import STORED_MIME, front_end

_WIDGET_MIME = "application/vnd.jupyter.widget-view+json"
# A shadow root keeps the page's styles out, and hides the picture that stands in until then.
_SCRIPT = """<script type="module">
import {{ mountStored }} from "data:text/javascript;base64,{views}";
for (const holder of document.querySelectorAll("[data-jitviz]")) {{
  const parent = document.createElement("div");
  const tell = (error) => (parent.textContent = `jitviz cannot show this: ${{error.message}}`);
  holder.attachShadow({{ mode: "open" }}).append(parent);
  mountStored(JSON.parse(holder.dataset.jitviz), parent).catch(tell);
}}
</script>"""


class ViewsExporter(HTMLExporter):
    """nbconvert's own HTML, with each view drawn from the data that its output stores."""

    export_from_notebook = "HTML with jitviz Views"

    def from_notebook_node(  # type: ignore[override]
        self, nb: NotebookNode, resources: dict[str, Any] | None = None, **options: Any
    ) -> tuple[str, dict[str, Any]]:
        page, resources = super().from_notebook_node(nb, resources, **options)
        start, end, rest = page.rpartition("</body>")
        if "data-jitviz=" in page:
            script = _SCRIPT.format(views=b64encode(front_end("views.js").encode()).decode())
            page = start + script + end + rest
        return page, resources

    def _preprocess(self, nb: NotebookNode, resources: Any) -> tuple[NotebookNode, Any]:
        # A registered preprocessor could come before the one that executes the notebook.
        nb, resources = super()._preprocess(nb, resources)
        if self.sanitize_html:  # which asks for a page without the outputs' scripts
            return nb, resources
        outputs = [output for cell in nb.cells for output in cell.get("outputs", ())]
        for output in outputs:
            if STORED_MIME in output.get("data", ()):
                output.data = {"text/html": _holder_of(output.data)}
        if not any(_WIDGET_MIME in output.get("data", ()) for output in outputs):
            nb.metadata.pop("widgets", None)  # or the page would fetch a widget manager
        return nb, resources


def _holder_of(data: dict[str, Any]) -> str:
    text = escape(data.get("text/plain", ""))
    stand_in = f"<pre>{text}</pre>"
    if picture := data.get("image/svg+xml"):
        source = f"data:image/svg+xml;base64,{b64encode(picture.encode()).decode()}"
        stand_in = f'<img alt="{text}" src="{source}">'
    stored = escape(msgspec.json.encode(dict(data[STORED_MIME])).decode())
    return f'<div data-jitviz="{stored}">{stand_in}</div>'
