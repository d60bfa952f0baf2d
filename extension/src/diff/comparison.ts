/** The pairs of values that correspond in two runs, and their errors. */
import type { RelativeError } from "../graph/error-paint";
import type { Pair } from "./changes";

/** What `jitviz.views.diff.values` sends. Its lists have an entry for each pair. */
export interface ComparisonData {
  outcome: "agree" | "differ" | "unsure";
  verdict: string[];
  leftOut: string[];
  rtol: number;
  /** On each side, the pair's node less that of the pair before. */
  steps: Pair<number[]>;
  outputs: Pair<number[]>;
  /** What the tolerance is held against. */
  errors: RelativeError[];
  differs: (0 | 1)[];
  /** For the few pairs where the error over all elements is another. */
  wholeErrors: [pair: number, error: RelativeError][];
  divergence: { kind: string; pair: number; suspects: Pair<number[]> } | null;
}

/** Orders errors, of which null is the largest. */
export const sizeOf = (error: RelativeError) => error ?? Infinity;

export class Comparison {
  /** On each side: the node of each pair, and the pair that stands for each node. */
  readonly nodes: number[][];
  readonly pairOf: Map<number, number>[];

  constructor(readonly data: ComparisonData) {
    this.nodes = data.steps.map((steps) => {
      let node = 0;
      return steps.map((step) => (node += step));
    });
    this.pairOf = this.nodes.map((nodes) => {
      const worst = new Map<number, number>();
      nodes.forEach((node, pair) => worst.set(node, this.worse(worst.get(node) ?? pair, pair)));
      if (data.divergence) worst.set(nodes[data.divergence.pair], data.divergence.pair);
      return worst;
    });
  }

  get size(): number {
    return this.data.errors.length;
  }

  /** Where the view opens: at the divergence, or else at the end of the run. */
  get start(): number {
    return this.data.divergence?.pair ?? this.size - 1;
  }

  /** Of two pairs, the one with the larger error, or else the first. */
  worse(pair: number, other: number): number {
    const { errors } = this.data;
    return sizeOf(errors[other]) > sizeOf(errors[pair]) ? other : pair;
  }

  /** The pair of the last of these nodes that has one, or -1. */
  lastPairIn(side: number, ids: number[]): number {
    const pairs = this.pairOf[side];
    return pairs.get(ids.findLast((node) => pairs.has(node)) ?? -1) ?? -1;
  }

  errorsByNode(side: number): Map<number, RelativeError> {
    return new Map([...this.pairOf[side]].map(([node, pair]) => [node, this.data.errors[pair]]));
  }
}
