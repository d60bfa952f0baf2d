import type { Category } from "./categories";
import type { Graph } from "./data";
import { runsOf } from "./flows";

/** The totals of some nodes. */
export interface Summary {
  ops: number;
  parameters: number;
  /** The parameters and constants that they read. */
  weights: number[];
  flops: number;
  bytes: number;
  guards: number;
  escapes: number;
  constants: number;
  failed: boolean;
  /** Ops of each category. */
  categories: Map<Category, number>;
}

/** How many of these nodes each call has. */
function tally({ call, calls }: Graph, nodes: number[]): [row: number, count: number][] {
  if (nodes.length < calls.length) return nodes.map((node) => [call[node], 1]);
  const counts = new Int32Array(calls.length);
  for (let at = 0; at < nodes.length; at++) counts[call[nodes[at]]] += 1;
  return Array.from(counts.entries()).filter(([, count]) => count);
}

export function summarise(
  { graph, absorbed }: { graph: Graph; absorbed: Uint8Array },
  nodes: number[],
): Summary {
  const { links, linkStart } = graph;
  const counts = { ops: 0, parameters: 0, flops: 0, bytes: 0, guards: 0, escapes: 0, constants: 0 };
  const summary: Summary = { ...counts, weights: [], failed: false, categories: new Map() };
  let mayHaveRaised = false;
  for (const [row, count] of tally(graph, nodes)) {
    const { kind, category, flops, bytes, outputs } = graph.calls[row];
    mayHaveRaised ||= !outputs.length;
    if (kind === "guard") summary.guards += count;
    if (kind === "escape") summary.escapes += count;
    if (kind !== "op") continue;
    summary.ops += count;
    summary.flops += flops * count;
    summary.bytes += bytes * count;
    summary.categories.set(category, (summary.categories.get(category) ?? 0) + count);
  }
  for (const node of graph.flows.size ? nodes : []) {
    const { kind, category, flops, bytes } = graph.callOf(node);
    if (graph.notes.get(node)?.port) {
      summary.ops -= 1;
      summary.categories.set(category, (summary.categories.get(category) ?? 0) - 1);
      if (!summary.categories.get(category)) summary.categories.delete(category);
    }
    const more = kind === "op" ? runsOf(graph, node) - 1 : 0;
    summary.flops += flops * more;
    summary.bytes += bytes * more;
  }
  summary.failed = mayHaveRaised && nodes.some((node) => graph.notes.get(node)?.error);

  const weights = new Set<number>();
  for (const node of graph.weights.size ? nodes : []) {
    for (let link = linkStart[node]; link < linkStart[node + 1]; link++) {
      if (absorbed[links[link]]) weights.add(graph.weightOf(links[link]));
    }
  }
  summary.weights = [...weights];
  for (const weight of weights) {
    const size = graph.typeOf(weight)?.size ?? 0;
    if (graph.isParameter(weight)) summary.parameters += size;
    else if (size && graph.callOf(weight).op === "constant") summary.constants += 1;
  }
  return summary;
}
