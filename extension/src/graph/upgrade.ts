/** Works out what Python sends today, for graphs that were stored in version 1. */
import type { Graph } from "./data";

/** By the rule that drew them then. Today's is in `jitviz.analysis.saved_outputs`. */
export function savedInVersion1(graph: Graph): Set<number> {
  const detaches = graph.calls.map(({ op, stage }) => op === "aten.detach.default" && !stage);
  if (!detaches.includes(true)) return new Set();
  const followsSource = (node: number) => {
    const [source] = graph.inputsOf(node);
    const isOp = graph.callOf(source).kind === "op" && !graph.weights.has(source);
    return isOp && node - source <= 3 && graph.stack[source] === graph.stack[node];
  };
  const saved = new Set(graph.where((node) => detaches[graph.call[node]] && followsSource(node)));
  for (let node = 0; node < graph.size; node++) {
    if (graph.callOf(node).stage) continue;
    for (let link = graph.linkStart[node]; link < graph.linkStart[node + 1]; link++) {
      saved.delete(graph.links[link]);
    }
  }
  for (const [, values] of graph.results) for (const [node] of values) saved.delete(node);
  return saved;
}
