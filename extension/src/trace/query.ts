/** Finds nodes by op, name, scope, type or source text. */
import { type Graph, typeText } from "../graph/data";

/** A word, with its prefix if it has one. Quotes keep spaces, and so does a shape's bracket. */
const WORD =
  /(?:(op|scope|shape|source):\s*)?(?:"([^"]*)"?|([([][\d\s,]+[)\]]|\d+(?:\s*[,×]\s*\d+)+|\S+))/g;

/** What fused ops do inside, which the user may know them by. */
const FUSED: [op: RegExp, parts: string][] = [
  [/attention|transformer_?encoder/, "softmax matmul attention"],
  [/transformer_?encoder/, "linear layer_norm"],
  [/rnn_layer|cudnn_rnn|lstm|gru/, "matmul sigmoid tanh"],
  [/rnn_layer/, "lstm"],
  [/\.(add|badd|addb|b)?m[mv]\b|gemm/, "matmul"],
  [/addmm|gemm/, "linear"],
  [/nll_loss/, "cross_entropy"],
];

enum Match {
  None,
  Surroundings,
  Part,
  Name,
}

/** `(1, 7, 768)`, `1x7x768` and `1×7×768` all read `1×7×768`. */
function asShape(term: string): string {
  return term.replace(/^[([]\s*|[\s,]*[)\]]$/g, "").replace(/(?<=\d)\s*[,×x]\s*(?=\d)/g, "×");
}

/** Numbers match whole: `64` is not in `640`, nor `h.1` in `h.10` or `branch.1`. */
function pattern(term: string): RegExp {
  const start = /^\d|^\w+\.\d/.test(term) ? "(?<![a-z\\d])" : "";
  const end = /\d$/.test(term) ? "(?!\\d)" : "";
  return new RegExp(start + term.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&") + end, "i");
}

function matcher(graph: Graph, field: string | undefined, term: string): (node: number) => Match {
  const within = (name: string, test = pattern(term)) => {
    return (text: string) => (!field || field === name) && test.test(text);
  };
  const isShape = /^\d+(×\d+)*$/.test(asShape(term));
  const [inOp, inScope, inSource] = [within("op"), within("scope"), within("source")];

  // Each table is searched once, however many nodes share its rows.
  const types = graph.types.map(typeText).map(within("shape", pattern(asShape(term) || term)));
  const calls = graph.calls.map(({ op, name, outputs }) => {
    if (inOp(op) || inOp(name) || outputs.some((type) => types[type])) return Match.Name;
    const isPart = FUSED.some(([fused, parts]) => fused.test(op.toLowerCase()) && inOp(parts));
    return isPart ? Match.Part : Match.None;
  });
  const names = graph.scopeNames.map(({ path, type }) => inScope(`${path} ${type}`));
  const scopes: boolean[] = [];
  graph.scopeParent.forEach((parent, scope) => {
    scopes.push(names[graph.scopeName[scope]] || (parent > 0 && scopes[parent]));
  });
  // A line also stands for all that its calls ran.
  const stacks: boolean[] = [];
  for (const frame of graph.frames) {
    const isHere = inSource(graph.textOf(frame)) || (!isShape && inSource(graph.placeOf(frame)));
    stacks.push(isHere || stacks[frame.caller]);
  }
  const labelled = new Set<number>();
  for (const [node, { label }] of graph.notes) if (label && inOp(label)) labelled.add(node);

  return (node) => {
    if (labelled.size && labelled.has(node)) return Match.Name;
    const isAround = scopes[graph.scope[node]] || stacks[graph.stack[node]];
    return calls[graph.call[node]] || (isAround ? Match.Surroundings : Match.None);
  };
}

/** The nodes that match every word: by name, as part of a fused op, by place, and then weights. */
export function findNodes(graph: Graph, query: string): number[] {
  const matchers = [...query.toLowerCase().matchAll(WORD)]
    .filter(([, , quoted, word]) => quoted || (word && !/^(op|scope|shape|source):$/.test(word)))
    .map(([, field, quoted, word]) => matcher(graph, field, quoted ?? word));
  const ranks: number[][] = [[], [], [], []];
  for (let node = 0; matchers.length && node < graph.size; node++) {
    let [worst, best] = [Match.Name, Match.None];
    for (const matches of matchers) {
      const match = matches(node);
      worst = Math.min(worst, match);
      best = Math.max(best, match);
    }
    if (worst) ranks[graph.weights.size && graph.weights.has(node) ? 0 : best].push(node);
  }
  return ranks.reverse().flat();
}
