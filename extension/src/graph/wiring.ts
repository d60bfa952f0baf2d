/** The wires between the boxes on show. One stands for hidden plumbing too. */
import type { Point } from "../layout";
import { type ArrayType, type Graph, shapeText } from "./data";
import type { Outline } from "./outline";
import { isSeed } from "./plumbing";
import type { Shape } from "./scene";
import { MOST_SKIPS } from "./skips";

const MOST_PLAIN_RESULTS = 3;

/** What one box gives along one trunk: its output, or a skip that leaves it early. */
export interface Strand {
  from: Shape;
  /** 0 for the output, and from 1 for the skips, latest first. */
  skip: number;
}

/** All that flows along a strand to one box. */
export interface Edge {
  strand: Strand;
  from: Shape;
  to: Shape;
  /** Node ids, in pairs: a source, then its reader, or -1 for a result. */
  pairs: number[];
  /** As they leave `from`. */
  types: Set<number>;
  /** `saved` is put by for the backward pass or a cache. `write` orders a read after a write. */
  kind: "data" | "saved" | "write";
  points: Point[];
}

interface Flow {
  from: number;
  to: number;
  source: number;
  reader: number;
  type: number | undefined;
  kind: Edge["kind"];
}

/** Every read that crosses from one box to another, and the nodes that their own box reads. */
function collectFlows(outline: Outline, boxes: Shape[]): [Flow[], Uint8Array] {
  const { graph, order, position, absorbed, hidden } = outline;
  const owner = new Int32Array(outline.root.end).fill(-1);
  boxes.forEach(({ item }, index) => owner.fill(index, item.start, item.end));
  const flows: Flow[] = [];
  const isReadWithin = new Uint8Array(graph.size);
  const add = (input: number, reader: number, to: number, type: number | undefined) => {
    const source = outline.sourceOf(input);
    if (absorbed[source] || position[source] < 0) return;
    const from = owner[position[source]];
    if (from === to) isReadWithin[source] = 1;
    if (from === to || from < 0) return;
    const isSaved =
      reader < 0
        ? graph.results[boxes[to].item.node][1].length > MOST_PLAIN_RESULTS
        : graph.callOf(source).stage < graph.callOf(reader).stage && !isSeed(graph, input);
    for (let at = input; hidden[at] && owner[position[at]] !== from; at = graph.inputsOf(at)[0]) {
      type = graph.callOf(at).operands[0][1];
    }
    const kind = type === undefined ? "write" : isSaved ? "saved" : "data";
    flows.push({ from, to, source, reader, type, kind });
  };
  order.forEach((node, at) => {
    if (hidden[node]) return;
    const first = graph.linkStart[node];
    for (let link = first; link < graph.linkStart[node + 1]; link++) {
      add(graph.links[link], node, owner[at], graph.callOf(node).operands[link - first]?.[1]);
    }
  });
  boxes.forEach(({ item }, index) => {
    if (item.kind !== "result") return;
    for (const [node, type] of graph.results[item.node][1]) add(node, -1, index, type);
  });
  return [flows, isReadWithin];
}

/** For each node whose value leaves a stage of a model before its end, its number as a skip. */
function numberSkips(graph: Graph, flows: Flow[], isReadWithin: Uint8Array, boxes: Shape[]) {
  const given = boxes.map(() => new Set<number>());
  for (const { from, source, reader, kind } of flows) {
    if (kind === "data" && reader >= 0 && !graph.callOf(source).stage) given[from].add(source);
  }
  const numbers = new Map<number, number>();
  boxes.forEach(({ item }, index) => {
    const isStage = item.levels > (item.kind === "scope" ? 1 : 0);
    if (!isStage || item.role === "loop" || item.role === "rest") return;
    const isMap = (node: number) => (graph.typeOf(node)?.shape?.length ?? 0) > 1;
    const [, ...earlier] = [...given[index]].sort((a, b) => b - a);
    const skips = earlier.filter((node) => isReadWithin[node] && isMap(node));
    if (skips.length <= MOST_SKIPS) skips.forEach((node, at) => numbers.set(node, at + 1));
  });
  return numbers;
}

/**
 * Nearly every layer saves something for the backward pass. While that is one box, a wire from
 * each would only bury the model.
 */
function withoutSaved(flows: Flow[], boxes: Shape[]): Flow[] {
  const isBackward = ({ to }: Flow) => boxes[to].item.role === "backward";
  const starts = new Map<number, Flow>();
  for (const flow of flows.filter(isBackward)) {
    const best = starts.get(flow.to);
    if (!best || (best.kind !== "data" && (flow.kind === "data" || flow.source > best.source)))
      starts.set(flow.to, flow);
  }
  const kept = flows.filter((flow) => flow.kind === "data" || !isBackward(flow));
  // Where the first gradient was given, the wire comes from the last thing saved.
  return [...kept, ...[...starts.values()].filter(({ kind }) => kind !== "data")];
}

export function collectEdges(outline: Outline, boxes: Shape[]): Edge[] {
  const [flows, isReadWithin] = collectFlows(outline, boxes);
  const skips = numberSkips(outline.graph, flows, isReadWithin, boxes);
  const strands = new Map<number, Strand>();
  const edges = new Map<number, Edge>();
  for (const { from, to, source, reader, type, kind } of withoutSaved(flows, boxes)) {
    const skip = (kind === "data" && skips.get(source)) || 0;
    const strandKey = from * (MOST_SKIPS + 1) + skip;
    const key = strandKey * boxes.length + to;
    let edge = edges.get(key);
    if (!edge) {
      const strand = strands.get(strandKey) ?? { from: boxes[from], skip };
      strands.set(strandKey, strand);
      const ends = { strand, from: boxes[from], to: boxes[to] };
      edges.set(key, (edge = { ...ends, pairs: [], types: new Set(), kind, points: [] }));
    }
    edge.pairs.push(source, reader);
    if (type === undefined) continue;
    edge.types.add(type);
    if (edge.kind !== "data") edge.kind = kind;
  }
  return [...edges.values()];
}

/** The largest thing that an edge carries, a mask aside. */
export function largestOn(graph: Graph, { types }: Edge) {
  const weight = ({ dtype, size }: ArrayType) => (dtype === "bool" ? -1 : size);
  const given = [...types].map((type) => graph.types[type]);
  return given.length ? given.reduce((a, b) => (weight(b) >= weight(a) ? b : a)) : undefined;
}

export function labelOf(graph: Graph, edge: Edge): string {
  const largest = largestOn(graph, edge);
  return largest ? shapeText(largest) : "";
}
