"""What the view shows besides of `torch.compile`: generated code, graph breaks and notices."""

from collections.abc import Sequence

from jitviz.ir import Stack
from jitviz.lowering.core.handles import Compiled, GraphBreak, NamedKernel
from jitviz.views.base.source_table import clean
from jitviz.views.feed import Data
from jitviz.views.graph_table import GraphTable

LONGEST_REASON = 600


def data_of(
    compiled: Compiled, kernels: Sequence[NamedKernel], traced: GraphTable, is_whole: bool
) -> Data:
    """An overview has no definitions, which are most of the bytes."""
    code = [compiled.code[kernel.name] for kernel in kernels]
    texts = [clean(item.definition) if is_whole else "" for item in code]
    definitions = {text: index for index, text in enumerate(dict.fromkeys(texts))}
    return {
        "graph": [item.graph for item in code],
        "stage": [item.stage for item in code],
        "match": [item.match for item in code],
        "definition": [definitions[text] for text in texts],
        "call": [clean(item.call) for item in code],
        "outputs": [dict(item.outputs) if is_whole else {} for item in code],
        "definitions": list(definitions),
        "byLine": [handle for handle, how in compiled.matches.items() if how == "line"],
        "missing": list(compiled.missing),
        "breaks": [
            {"stack": traced.sources.index(_stack_of(item)), "reason": _reason_of(item)}
            for item in compiled.breaks
        ],
        "notices": [clean(notice) for notice in compiled.notices],
    }


def _stack_of(item: GraphBreak) -> Stack:
    is_elsewhere = item.user_site and item.user_site != item.site
    return Stack(item.site, Stack(item.user_site) if item.user_site and is_elsewhere else None)


def _reason_of(item: GraphBreak) -> str:
    """Dynamo goes on with what its own developers need."""
    reason = item.reason.partition("Developer debug context")[0].strip()
    reason = "\n".join(line for line in reason.splitlines() if line.strip())
    return clean(reason[:LONGEST_REASON] + "…" * (len(reason) > LONGEST_REASON))
