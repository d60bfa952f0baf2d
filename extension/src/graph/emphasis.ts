/** What stands out in a drawing: the selection, what feeds it and what it feeds, and marks. */
import type { Graph } from "./data";
import type { Item } from "./item";
import type { Outline } from "./outline";
import type { Edge } from "./wiring";

/** How to colour a box: by `heat` from 0 to 1, or with a CSS `colour`. `note` is written on it. */
export interface Paint {
  heat?: number;
  colour?: string;
  note?: string;
}

export interface Painter {
  (ids: number[], item: Item): Paint | null;
  /** Whether it is also asked about the boxes of the graph's results. */
  paintsResults?: boolean;
}

/** Nodes whose values were replaced, each with a word for how: "patched", "zeroed". */
export type Patches = ReadonlyMap<number, string>;

export const SELECTED = 1;
export const FEEDS = 2;
export const FED = 4;
export const ON_PATH = 8;
export const MATCHED = 16;

/** Ids only ever point backwards, so one sweep each way finds all ancestors and descendants. */
function spread(graph: Graph, flags: Uint8Array): void {
  const { links, linkStart, size } = graph;
  for (let node = size - 1; node >= 0; node--) {
    if (!(flags[node] & (SELECTED | FEEDS))) continue;
    for (let link = linkStart[node]; link < linkStart[node + 1]; link++)
      flags[links[link]] |= FEEDS;
  }
  for (let node = 0; node < size; node++) {
    for (let link = linkStart[node]; link < linkStart[node + 1]; link++) {
      if (flags[links[link]] & (SELECTED | FED)) flags[node] |= FED;
    }
  }
}

export class Emphasis {
  private flags: Uint8Array;
  private isBlank: boolean;
  readonly hasSelection: boolean;

  constructor(
    private outline: Outline,
    selection: number[],
    matches: number[],
    readonly path: number[],
    private patches: Patches = new Map(),
  ) {
    this.flags = new Uint8Array(outline.graph.size);
    this.hasSelection = selection.length > 0;
    this.isBlank = !selection.length && !matches.length && !path.length;
    for (const node of selection) this.flags[node] |= SELECTED;
    for (const node of matches) this.flags[node] |= MATCHED;
    for (const node of path) this.flags[node] |= ON_PATH;
    if (this.hasSelection) spread(outline.graph, this.flags);
  }

  /** The flags of all nodes in an item together, and how many of them match the search. */
  of(item: Item): { flags: number; matches: number } {
    let [flags, matches] = [0, 0];
    for (const node of this.isBlank ? [] : this.outline.nodesOf(item)) {
      flags |= this.flags[node];
      if (this.flags[node] & MATCHED) matches += 1;
    }
    if (item.kind !== "result") return { flags, matches };
    return { flags: (flags & ON_PATH) | (flags & (SELECTED | FED) ? FED : 0), matches: 0 };
  }

  /** The word for a patch in an item. A hidden view's patch shows on the op before it. */
  patchIn(item: Item): string | undefined {
    const { outline } = this;
    for (const [patched, word] of this.patches) {
      let node = patched;
      while (outline.hides(node) && outline.graph.inputsOf(node).length) {
        node = outline.graph.inputsOf(node)[0];
      }
      if (item.start <= outline.position[node] && outline.position[node] < item.end) return word;
    }
  }

  edgeClass({ pairs }: Edge): string {
    let name = "";
    for (let index = 0; index < pairs.length; index += 2) {
      const source = this.flags[pairs[index]];
      const reader = this.flags[pairs[index + 1]] ?? ON_PATH;
      if (source & reader & ON_PATH) return "jv-on-path";
      if (reader & (SELECTED | FEEDS)) name = "jv-feeds";
      else if (source & (SELECTED | FED)) name ||= "jv-fed";
    }
    return name;
  }
}
