/** Ops that compute nothing: views, aliases, copies and casts. */
import type { Call, Graph } from "./data";

/** Modules that are nothing but plumbing, and yet a layer to their author. */
const SHAPING_LAYER = /flatten|reshape|rearrange|permute/i;

function isPlumbing({ kind, name, operands, outputs, writes, bytes, plumbing }: Call): boolean {
  if (kind !== "op" || writes || outputs.length !== 1 || !operands.length) return false;
  if (name === "getitem") return operands.length === 1 && !bytes;
  return plumbing;
}

/** `backward()` starts from a gradient of ones. */
export function isSeed(graph: Graph, node: number): boolean {
  const { name, stage } = graph.callOf(node);
  return (
    name === "ones_like" && !stage && node + 1 < graph.size && graph.callOf(node + 1).stage > 0
  );
}

/**
 * Marks the plumbing that a wire can stand for. What leads nowhere keeps its box, and so does
 * what reads through an alias, or has an operand that no wire would show.
 */
export function findPlumbing(graph: Graph, absorbed: Uint8Array, isRead: Uint8Array): Uint8Array {
  const hidden = new Uint8Array(graph.size);
  const candidates = graph.calls.map(isPlumbing);
  const shaping = graph.scopeNames.map(({ type }) => SHAPING_LAYER.test(type));
  const results = new Set(graph.results.flatMap(([, values]) => values.map(([node]) => node)));
  for (let node = 0; node < graph.size; node++) {
    const row = graph.call[node];
    // Batch norm sets memory aside that it never uses on a CPU.
    if (graph.calls[row].op === "aten.empty.memory_format" && !isRead[node] && !results.has(node)) {
      hidden[node] = Number(node + 1 < graph.size && graph.callOf(node + 1).category === "norm");
    }
    if (!(candidates[row] || isSeed(graph, node)) || absorbed[node]) continue;
    const { name, after, stage } = graph.calls[row];
    const [source, ...others] = graph.inputsOf(node);
    if (name !== "detach" && (after || others.some((other) => !absorbed[other]))) continue;
    if (absorbed[source] || (!stage && shaping[graph.scopeName[graph.scope[node]]])) continue;
    const endsAnOp = results.has(node) && graph.callOf(source).kind === "op";
    if (isRead[node] || endsAnOp) hidden[node] = 1;
  }
  return hidden;
}
