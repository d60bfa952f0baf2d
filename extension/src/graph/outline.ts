/** The tree of items over a graph. It is made anew whenever the graph grows. */
import type { Graph } from "./data";
import { fold } from "./folding";
import { gather, hashText, Item, mix } from "./item";
import { findPlumbing } from "./plumbing";
import { summarise, type Summary } from "./summary";

/** How a graph is drawn. */
export interface Look {
  /** Whether a layer or a statement is one box under its own name, rather than its ops. */
  layers: boolean;
  /** Whether views, aliases, copies and casts get boxes. */
  plumbing: boolean;
}

export const AS_WRITTEN: Look = { layers: true, plumbing: false };
export const AS_RUN: Look = { layers: false, plumbing: true };

export class Outline {
  readonly root = new Item("scope", "root", 0, 0);
  /** Inputs and then ops as they ran, without weights. An index here is a position. */
  readonly order: number[];
  /** Of each node: its position, that of its first reader if it is a weight, or -1 if left out. */
  readonly position: Int32Array;
  /** Of each node, whether it is drawn inside its readers. */
  readonly absorbed: Uint8Array;
  /** Of each node, whether it is plumbing that has a position but no box. */
  readonly hidden: Uint8Array;
  private elapsed: Float64Array;
  private summaries = new Map<Item, Summary>();
  private members = new Map<Item, number[]>();
  /** The nodes at each position that have no box of their own. */
  private guests = new Map<number, number[]>();

  /** `stage` 0 shows only the forward pass, 1 only the backward, and null both. */
  constructor(
    readonly graph: Graph,
    readonly stage: number | null = null,
    readonly running = false,
    readonly look = AS_RUN,
  ) {
    this.position = new Int32Array(graph.size).fill(-1);
    this.absorbed = new Uint8Array(graph.size);
    const isRead = new Uint8Array(graph.size);
    for (let link = 0; link < graph.links.length; link++) isRead[graph.links[link]] = 1;
    // A reader may be yet to come. In the end, a weight or view that nothing reads gets a box.
    if (running) isRead.fill(1);
    for (const weight of graph.weights) this.absorbed[weight] = isRead[weight];
    this.hidden = look.plumbing
      ? new Uint8Array(graph.size)
      : findPlumbing(graph, this.absorbed, isRead);
    this.order = this.chooseNodes();
    this.houseWeights();
    this.elapsed = new Float64Array(this.order.length + 1);
    for (let node = 0; node < graph.size; node++) {
      if (this.position[node] >= 0) this.elapsed[this.position[node] + 1] += graph.time[node];
    }
    for (let at = 0; at < this.order.length; at++) this.elapsed[at + 1] += this.elapsed[at];
    this.nest();
  }

  children(item: Item): Item[] {
    if (item.isGroup && !item.folded) {
      item.parts = fold(item, this);
      item.folded = true;
      for (const part of item.parts) part.parent = item;
    }
    return item.parts;
  }

  /** The innermost item that covers both positions. */
  itemAt(first: number, last = first): Item {
    for (let item = this.root; ;) {
      const inner = this.children(item).find((child) => child.start <= first && last < child.end);
      if (!inner) return item;
      item = inner;
    }
  }

  itemOf(node: number): Item | null {
    return this.position[node] >= 0 ? this.itemAt(this.position[node]) : null;
  }

  /** Whether a node is hidden plumbing, or a weight that only such reads. */
  hides(node: number): boolean {
    return this.position[node] >= 0 && !!this.hidden[this.order[this.position[node]]];
  }

  /** The node that a wire from this one starts at: itself, or what hidden plumbing passes on. */
  sourceOf(node: number): number {
    while (this.hidden[node]) node = this.graph.links[this.graph.linkStart[node]];
    return node;
  }

  isBackward({ start }: Item): boolean {
    return start < this.order.length && this.graph.callOf(this.order[start]).stage > 0;
  }

  /** The item with this key, which covers this node. */
  find(key: Item["key"], node: number): Item | undefined {
    return this.itemOf(node)
      ?.lineage()
      .find((item) => item.key === key);
  }

  /** In microseconds. */
  timeOf(item: Item): number {
    const last = this.order.length;
    return this.elapsed[Math.min(item.end, last)] - this.elapsed[Math.min(item.start, last)];
  }

  /** The ids of all nodes in an item, in order, with the weights that it is the first to read. */
  nodesOf(item: Item): number[] {
    if (item.kind === "result") return this.graph.results[item.node][1].map(([node]) => node);
    let nodes = this.members.get(item);
    if (!nodes) {
      nodes = this.order.slice(item.start, item.end);
      const own = nodes.length;
      for (let at = item.start; this.guests.size && at < item.start + own; at++) {
        for (const guest of this.guests.get(at) ?? []) nodes.push(guest);
      }
      if (!isSorted(nodes)) nodes = Array.from(Int32Array.from(nodes).sort());
      this.members.set(item, nodes);
    }
    return nodes;
  }

  /** The last node of a group that is a result, or that its own pass reads after the group. */
  outputOf({ start, end }: Item): number | undefined {
    const { graph, order, position } = this;
    let last = -1;
    const consider = (node: number) => {
      if (position[node] < end && !this.absorbed[node]) last = Math.max(last, position[node]);
    };
    const { stage } = graph.callOf(order[start]);
    for (const reader of order.slice(end)) {
      if (graph.callOf(reader).stage === stage) graph.inputsOf(reader).forEach(consider);
    }
    for (const [, values] of graph.results) for (const [node] of values) consider(node);
    return last >= start ? order[last] : undefined;
  }

  summaryOf(item: Item): Summary {
    let summary = this.summaries.get(item);
    if (!summary)
      this.summaries.set(
        item,
        (summary = summarise(this, item.kind === "result" ? [] : this.nodesOf(item))),
      );
    return summary;
  }

  private chooseNodes(): number[] {
    const { graph, absorbed, stage } = this;
    const { saved } = graph;
    const inputs: number[] = [];
    const ops = new Array<number>(graph.size);
    let count = 0;
    for (let node = 0; node < graph.size; node++) {
      const call = graph.callOf(node);
      if (absorbed[node] || (stage !== null && Math.min(call.stage, 1) !== stage)) continue;
      if (saved.size && saved.has(node)) continue;
      if (call.kind !== "input") ops[count++] = node;
      else inputs.push(node);
    }
    ops.length = count;
    const order = inputs.concat(ops);
    for (let at = 0; at < order.length; at++) this.position[order[at]] = at;
    for (const node of saved) {
      this.position[node] = this.position[graph.inputsOf(node)[0]];
      if (this.position[node] >= 0) this.addGuest(node);
    }
    return order;
  }

  private addGuest(node: number): void {
    const guests = this.guests.get(this.position[node]);
    if (guests) guests.push(node);
    else this.guests.set(this.position[node], [node]);
  }

  private houseWeights(): void {
    const { graph, position } = this;
    if (!graph.weights.size) return;
    for (let node = graph.size - 1; node >= 0; node--) {
      if (position[node] < 0) continue;
      for (let link = graph.linkStart[node]; link < graph.linkStart[node + 1]; link++) {
        if (this.absorbed[graph.links[link]]) position[graph.links[link]] = position[node];
      }
      if (this.absorbed[node]) this.addGuest(node);
    }
  }

  private nest(): void {
    const { graph, root, order } = this;
    const opHashes = graph.calls.map((call) => hashText(call.op));
    const nameHashes = graph.scopeNames.map(({ name, type }) =>
      hashText(`${type} ${name.replace(/\d+/g, "")}`),
    );
    root.scope = 0;
    root.parts = [];
    const open = [root];
    const depths = new Int32Array(graph.scopeParent.length); // of the open scopes; else 0
    const closeTo = (depth: number, end: number) => {
      while (open.length > depth) {
        const group = open.pop() as Item;
        depths[group.scope] = 0;
        group.end = end;
        if (!group.parts.length) continue;
        let hash = nameHashes[graph.scopeName[group.scope]];
        // All loops have one name, so only what they hold can make two alike.
        for (const part of graph.flows.has(group.scope) ? group.parts : []) {
          hash = mix(hash, part.signature);
        }
        open[open.length - 1].parts.push(sealed(group, hash));
      }
    };
    depths[0] = 1;
    let stage = 0;
    const entered: number[] = [];
    for (let at = 0; at < order.length; at++) {
      const node = order[at];
      const call = graph.callOf(node);
      const isInput = call.kind === "input";
      if (call.stage !== stage) closeTo(1, at);
      stage = call.stage;
      let scope = isInput ? 0 : graph.scope[node];
      for (; !depths[scope]; scope = graph.scopeParent[scope]) entered.push(scope);
      closeTo(depths[scope], at);
      for (let inner = entered.pop(); inner !== undefined; inner = entered.pop()) {
        const group = new Item("scope", `scope${inner}:${node}`, at, at);
        group.scope = inner;
        group.parts = [];
        depths[inner] = open.push(group);
      }
      if (this.hidden[node]) continue;
      const leaf = new Item("node", node, at, at + 1);
      leaf.node = node;
      leaf.signature = isInput ? ~node : mix(opHashes[graph.call[node]], graph.stack[node]);
      open[open.length - 1].parts.push(leaf);
    }
    closeTo(1, order.length);
    if (this.stage === null && graph.hasBackward) this.gatherBackward();
    root.end = order.length;
    graph.results.forEach(([name, values], index) => {
      if (!values.some(([node]) => this.position[node] >= 0)) return;
      const result = new Item("result", `result${index}`, root.end, ++root.end);
      result.node = index;
      result.title = name;
      root.parts.push(result);
    });
  }

  /** Each backward pass is one box beside the forward pass, which is what its author wrote. */
  private gatherBackward(): void {
    const { parts } = this.root;
    this.root.parts = [];
    for (let start = 0, end = 1; start < parts.length; start = end++) {
      if (!this.isBackward(parts[start])) {
        this.root.parts.push(parts[start]);
        continue;
      }
      while (end < parts.length && this.isBackward(parts[end])) end++;
      const pass = gather("run", "backward", parts.slice(start, end), "backward pass");
      pass.role = "backward";
      // The first of a loop makes the gradients that the others add to, and is alike for all that.
      pass.signature = hashText(pass.title);
      const isOfPass = (at: number) =>
        this.order[at] >= 0 && !!this.graph.callOf(this.order[at]).stage;
      while (pass.start && isOfPass(pass.start - 1)) pass.start--;
      while (isOfPass(pass.end)) pass.end++;
      this.root.parts.push(pass);
    }
  }
}

function isSorted(nodes: number[]): boolean {
  for (let at = 1; at < nodes.length; at++) if (nodes[at - 1] > nodes[at]) return false;
  return true;
}

/**
 * Finishes a scope. Blocks are alike if their inner scopes are: the first of a model's layers
 * often runs a few ops more, to set up a cache or mask.
 */
function sealed(group: Item, nameHash: number): Item {
  const [first] = group.parts;
  if (group.length === 1 && first.kind === "node" && first.scope < 0) {
    first.scope = group.scope;
    first.signature = nameHash;
    first.levels = 1;
    return first;
  }
  group.signature = nameHash;
  group.levels = 1;
  for (const part of group.parts) {
    if (part.scope >= 0) group.signature = mix(group.signature, part.signature);
    group.levels = Math.max(group.levels, part.levels + 1);
  }
  return group;
}
