import type { Category } from "./categories";
import type { Graph } from "./data";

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

export function summarise(
  { graph, absorbed }: { graph: Graph; absorbed: Uint8Array },
  nodes: number[],
): Summary {
  const { links, linkStart } = graph;
  const counts = { ops: 0, parameters: 0, flops: 0, bytes: 0, guards: 0, escapes: 0, constants: 0 };
  const summary: Summary = { ...counts, weights: [], failed: false, categories: new Map() };
  const tallies: Partial<Record<Category, number>> = {};
  for (const node of nodes) {
    const { kind, category, flops, bytes, outputs } = graph.callOf(node);
    if (!outputs.length && graph.notes.get(node)?.error) summary.failed = true;
    if (kind === "guard") summary.guards += 1;
    if (kind === "escape") summary.escapes += 1;
    if (kind !== "op") continue;
    summary.ops += 1;
    summary.flops += flops;
    summary.bytes += bytes;
    tallies[category] = (tallies[category] ?? 0) + 1;
  }
  summary.categories = new Map(Object.entries(tallies) as [Category, number][]);

  const weights = new Set<number>();
  for (const node of graph.weights.size ? nodes : []) {
    for (let link = linkStart[node]; link < linkStart[node + 1]; link++) {
      if (absorbed[links[link]]) weights.add(graph.weightOf(links[link]));
    }
  }
  summary.weights = [...weights];
  for (const weight of weights) {
    const size = graph.typeOf(weight)?.size ?? 0;
    if (graph.callOf(weight).op !== "constant") summary.parameters += size;
    else if (size) summary.constants += 1;
  }
  return summary;
}
