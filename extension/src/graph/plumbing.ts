/** Ops that compute nothing: views, aliases, copies and casts. */
import type { Call, Graph } from "./data";

const words = (list: string) => new Set(list.split(/\s+/));

// In lower case without underscores, as one list for all three libraries.
const PLUMBING = words(`view unsafeview viewas reshape reshapealias flatten unflatten ravel
  squeeze unsqueeze expanddims expand expandas broadcastto t mt transpose permute swapaxes moveaxis
  movedim select slice narrow alias detach identity liftfresh clone copy contiguous asarray
  ascontiguousarray to tocopy astype cast`);
/** Modules that are nothing but plumbing, and yet a layer to their author. */
const SHAPING_LAYER = /flatten|reshape|rearrange|permute/i;

function isPlumbing({ kind, name, operands, outputs, writes, bytes }: Call): boolean {
  if (kind !== "op" || writes || outputs.length !== 1 || !operands.length) return false;
  if (name === "getitem") return operands.length === 1 && !bytes;
  return PLUMBING.has(name.toLowerCase().replaceAll("_", ""));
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

/** Autograd keeps an op's output with a `detach` right after it, which is drawn as part of it. */
export function savedByAutograd(graph: Graph): Set<number> {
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
