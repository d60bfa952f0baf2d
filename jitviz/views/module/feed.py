"""The feed of a module: its hierarchy, and the graph of each method."""

from jitviz.dialects import dialect_of
from jitviz.ir import Graph, ScopeKind
from jitviz.ir.scope import join_path
from jitviz.runtime.module import Method, Module, parts_of
from jitviz.views.base.source_table import clean
from jitviz.views.feed import Data, Feed, Json
from jitviz.views.trace.feed import MOST_STORED_NODES, GraphFeed, TraceFeed


def method_feed(method: Method) -> GraphFeed:
    graph, trace = method.graph, method.function.trace
    return TraceFeed(trace) if trace and not trace.state.is_expired() else GraphFeed(graph)


class ModuleFeed(Feed):
    kind = "module"

    def __init__(self, module: Module) -> None:
        self.module = module
        self._paths = {inner: path for path, inner in module.named_modules()}
        self._rows = {path: row for row, path in enumerate(self._paths.values())}
        self._methods = dict(module.named_methods())
        self._feeds = [method_feed(method) for method in self._methods.values()]

    def read(self, cursor: None = None) -> tuple[Data, None]:
        return self._snapshot(whole=True), None

    def summary(self) -> str:
        return repr(self.module)

    def picture(self) -> str | None:
        return self._feeds[0].picture() if self._feeds else None

    def stored(self) -> Data | None:
        size = sum(len(feed.graph) for feed in self._feeds)
        return self.read()[0] if size <= MOST_STORED_NODES else None

    def overview(self) -> Data:
        return self._snapshot(whole=False)

    def check_selection(self, ids: list[int]) -> None:
        # Only the browser knows which method is open, so the largest graph sets the limit.
        if self._feeds:
            max(self._feeds, key=lambda feed: len(feed.graph)).check_selection(ids)

    def on_forward(self, method: int, name: str, args: Data) -> Json:
        return self._feeds[method].answer(name, args)

    def _snapshot(self, whole: bool) -> Data:
        methods = [
            {
                "name": clean(name),
                "arguments": [clean(argument) for argument in method.graph.arguments],
                "nodes": len(feed.graph),
                "trace": feed.read()[0] if whole else feed.overview(),
                "owners": self._owners(feed.graph, name.rpartition(".")[0]) if whole else [],
                "weights": [node.id for node in feed.graph.parameters] if whole else [],
            }
            for (name, method), feed in zip(self._methods.items(), self._feeds, strict=True)
        ]
        return {"modules": self._hierarchy(), "methods": methods}

    def _hierarchy(self) -> list[Data]:
        rows: list[Data] = [
            {"name": "", "parent": -1, "type": clean(parts_of(module).type_name), "weights": []}
            for module in self._paths
        ]
        seen = set()
        for row, (module, path) in enumerate(self._paths.items()):
            for name, child in parts_of(module).children.items():
                if self._paths[child] == join_path(path, name):  # a shared one is listed once
                    rows[self._rows[self._paths[child]]] |= {"name": clean(name), "parent": row}
            for is_buffer, arrays in enumerate(parts_of(module).own_arrays()):
                for name, array in arrays.items():
                    dialect = dialect_of(array)
                    assert dialect is not None
                    found = dialect.type_of(array)
                    counted = 0 if is_buffer or id(array) in seen else found.size
                    seen.add(id(array))
                    weight = {"name": clean(name), "type": str(found), "count": counted}
                    rows[row]["weights"].append(weight)
        return rows

    def _owners(self, graph: Graph, prefix: str) -> list[int]:
        """For each node, the row of the submodule that ran it, or else whose weight it reads."""
        top = self._rows[prefix]
        by_scope: list[int] = []
        for scope in graph.scopes:
            outer = by_scope[scope.parent.id] if scope.parent else top
            is_module = scope.kind is ScopeKind.MODULE
            path = join_path(prefix, scope.path)
            by_scope.append(self._rows.get(path, outer) if is_module else outer)
        weights = {
            node.id: self._rows.get(join_path(prefix, (node.label or "").rpartition(".")[0]), top)
            for node in graph.parameters
        }
        owners = []
        for node in graph.nodes:
            row = by_scope[node.scope.id]
            if row == top:
                read = (weights[source] for source in (node.id, *node.inputs) if source in weights)
                row = next(read, top)
            owners.append(row)
        return owners
