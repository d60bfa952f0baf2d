/** `repeat` is like things in a row. `run` is any other stretch: loose ops, one pass, a chunk. */
export type ItemKind = "node" | "result" | "scope" | "repeat" | "run";

/** What a `repeat` or `run` stands for, where that decides how it is drawn or opened. */
export type Role =
  | "blocks" // a repeat of different modules, each of which feeds the next
  | "branches" // a repeat of different modules that do not feed each other
  | "loop" // a repeat of the same code and weights; it opens to its first pass
  | "rest" // a loop's other passes
  | "pass"
  | "statement"
  | "backward";

/**
 * One thing that can be drawn. It covers a stretch of the running order, from `start` to before
 * `end`, so items never depend on each other in a circle. A scope that is left and entered again,
 * as in the backward pass, is two items. Hidden plumbing leaves gaps between an item's children.
 */
export class Item {
  parent: Item | null = null;
  /** Of a `node`, its id. Of a `result`, its index. */
  node = -1;
  /** The scope that it stands for, or -1. A scope with a single op is drawn as that op. */
  scope = -1;
  /** The name of a `repeat` or `run`, and a quieter word beside it. */
  title = "";
  aside = "";
  /** A second line. */
  detail = "";
  /** The user's variable that gets what it gives. */
  variable = "";
  role: Role | null = null;
  repeats = 0;
  /** Of a repeat, the parts of its first two passes. These stay when `parts` is folded. */
  firstPasses: [Item[], Item[]] | null = null;
  /** Equal for items that are alike. */
  signature = 0;
  /** How many levels of scope it holds, its own included. */
  levels = 0;
  /** What it holds. `Outline.children` folds these on first use. */
  parts: Item[] = NO_ITEMS;
  folded = false;
  /** Of a chunk: what it counts, and from which number. */
  chunk: { noun: string; offset: number } | null = null;

  /** `key` stays the same while the graph grows. */
  constructor(
    readonly kind: ItemKind,
    readonly key: string | number,
    public start: number,
    public end: number,
  ) {}

  get isGroup(): boolean {
    return this.kind !== "node" && this.kind !== "result";
  }

  get length(): number {
    return this.end - this.start;
  }

  /** From the root down to this item. */
  lineage(): Item[] {
    const lineage: Item[] = [this];
    for (let item = this.parent; item; item = item.parent) lineage.push(item);
    return lineage.reverse();
  }
}

const NO_ITEMS: Item[] = [];

/** A group of these parts. Its key is made of `prefix` and the first part's key. */
export function gather(kind: ItemKind, prefix: string, parts: Item[], title = ""): Item {
  const [first, last] = [parts[0], parts[parts.length - 1]];
  const item = new Item(kind, `${prefix}:${first.key}`, first.start, last.end);
  item.parts = parts;
  item.title = title;
  for (let at = 0; at < parts.length; at++) {
    item.levels = Math.max(item.levels, parts[at].levels);
    item.signature = mix(item.signature, parts[at].signature);
  }
  return item;
}

export function gatherRepeat(prefix: string, parts: Item[], period: number): Item {
  const repeat = gather("repeat", `${prefix}${period}`, parts);
  repeat.repeats = parts.length / period;
  repeat.firstPasses = [parts.slice(0, period), parts.slice(period, 2 * period)];
  return repeat;
}

export function mix(hash: number, value: number): number {
  const mixed = Math.imul(hash ^ value, 0x9e3779b1);
  return (mixed ^ (mixed >>> 15)) >> 1;
}

export function hashText(text: string): number {
  let hash = 7;
  for (let index = 0; index < text.length; index++) hash = mix(hash, text.charCodeAt(index));
  return hash;
}
