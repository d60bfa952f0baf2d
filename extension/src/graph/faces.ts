/** What a box says, and how large that makes it. */
import { formatCount, plural } from "../base/format";
import type { Category } from "./categories";
import { type Graph, shapeText } from "./data";
import type { Item } from "./item";
import type { Outline } from "./outline";
import type { Summary } from "./summary";

export interface Face {
  /** Decides its form: a node's kind, an item's, or `failed`. */
  form: string;
  category: Category | null;
  title: string;
  aside: string;
  badges: { text: string; tone: string }[];
  /** A second line. */
  detail: string;
  /** Weights, each with its shape. */
  rows: { name: string; shape: string; baked: boolean }[];
  /** For a group's colour bar. */
  shares: [Category, number][];
}

export const HEADER_HEIGHT = 26;
const ROW_HEIGHT = 15;
const WIDEST_BOX = 300;
const MOST_ROWS = 4;
const BY_IMPORTANCE: Category[] = ["product", "attention", "norm", "activation", "reduction"];

const widths = new Map<string, number>();
let ruler: { context: CanvasRenderingContext2D | null; family: string } | undefined;

export function textWidth(text: string, font = "11px"): number {
  ruler ??= {
    context: document.createElement("canvas").getContext("2d"),
    family:
      getComputedStyle(document.body).getPropertyValue("--jp-ui-font-family") ||
      "system-ui, sans-serif",
  };
  const key = `${font} ${text}`;
  let width = widths.get(key);
  if (width === undefined) {
    if (ruler.context) ruler.context.font = `${font} ${ruler.family}`;
    width = Math.ceil(ruler.context?.measureText(text).width ?? 0);
    if (widths.size > 20_000) widths.clear();
    widths.set(key, width);
  }
  return width;
}

/** An item's name, and a quieter word to go beside it. */
export function namesOf(graph: Graph, item: Item): [string, string] {
  if (item.scope === 0) return [graph.name || "graph", ""];
  if (item.scope < 0) return [item.title || graph.titleOf(item.node), item.aside];
  const { name, type } = graph.describeScope(item.scope);
  return name && name !== type ? [name, type] : [type || "scope", ""];
}

function weightRows(graph: Graph, weights: number[]): Face["rows"] {
  const elements = (node: number) => graph.typeOf(node)?.size ?? 0;
  const rows = [...weights]
    .sort((a, b) => elements(b) - elements(a))
    .slice(0, weights.length > MOST_ROWS ? MOST_ROWS - 1 : MOST_ROWS)
    .map((node) => {
      const type = graph.typeOf(node);
      const baked = graph.callOf(node).op === "constant";
      const label = graph.titleOf(node);
      const name = /[A-Za-z_]\w*(?=\W*$)|[A-Za-z_]\w*\W+\d+\]?$/.exec(label)?.[0] ?? label;
      const shape = !type ? "" : type.shape?.join() === "0" ? "empty" : shapeText(type);
      return { name: name.replace(/['"]\]/, ""), shape, baked };
    });
  const more = weights.length - rows.length;
  return more ? [...rows, { name: `and ${more} more`, shape: "", baked: false }] : rows;
}

function describeNode(face: Face, graph: Graph, item: Item, summary: Summary): void {
  const call = graph.callOf(item.node);
  const note = graph.notes.get(item.node);
  face.aside = item.scope < 0 ? "" : [face.title, face.aside].filter(Boolean).join(" · ");
  face.title = graph.titleOf(item.node);
  face.form = note?.error ? "failed" : call.kind;
  face.rows = weightRows(graph, summary.weights);
  if (call.kind === "op") face.category = call.category;
  if (call.kind === "guard") face.badges.push({ text: "guard", tone: "jv-warn" });
  if (call.kind === "guard" && note?.expected) face.title += ` = ${note.expected}`;
  if (call.kind === "escape") face.badges.push({ text: "escape", tone: "jv-escape" });
  if (call.writes) face.badges.push({ text: "in place", tone: "" });
  if (note?.subgraphs) face.detail = plural(note.subgraphs.length, "subgraph");
  if (note?.detail) face.detail = note.detail;
  if (note?.error) {
    face.detail = call.operands.map(([, type]) => shapeText(graph.types[type])).join(", ");
  }
}

function describeGroup(face: Face, graph: Graph, item: Item, summary: Summary): void {
  const { ops, parameters, guards, escapes, constants, categories, weights } = summary;
  if (item.repeats)
    face.badges.push({ text: `×${item.repeats.toLocaleString("en")}`, tone: "jv-times" });
  if (guards) face.badges.push({ text: plural(guards, "guard"), tone: "jv-warn" });
  if (escapes) face.badges.push({ text: plural(escapes, "escape"), tone: "jv-escape" });
  // A layer with its own weights reads best as one op would.
  if (item.kind === "scope" && item.levels === 1 && weights.length && weights.length <= MOST_ROWS) {
    face.category = BY_IMPORTANCE.find((category) => categories.has(category)) ?? "arithmetic";
    face.rows = weightRows(graph, weights);
    return;
  }
  const facts = [
    ops ? plural(ops, "op") : plural(item.length, "node"),
    parameters && `${formatCount(parameters)} params`,
    constants && plural(constants, "constant"),
  ];
  face.detail = facts.filter(Boolean).join(" · ");
  face.shares = [...categories].sort(([a], [b]) => a.localeCompare(b));
}

/** Whether an item is of the backward pass, where neither its group nor the stage shown says so. */
export function startsBackward({ graph, order, stage }: Outline, { start, parent }: Item): boolean {
  const isBackward = (at: number) => graph.callOf(order[at]).stage > 0;
  if (!parent || stage !== null || !isBackward(start)) return false;
  return !parent.parent || !isBackward(parent.start);
}

export function faceOf(outline: Outline, item: Item, open: boolean): Face {
  const { graph } = outline;
  const [title, aside] = namesOf(graph, item);
  const blank = { category: null, badges: [], detail: "", rows: [], shares: [] };
  const face: Face = { ...blank, form: item.kind, title, aside };
  if (item.kind === "result") {
    const count = graph.results[item.node][1].length;
    return { ...face, aside: count > 1 ? plural(count, "array") : "" };
  }
  if (startsBackward(outline, item)) face.badges.push({ text: "backward", tone: "jv-back" });
  if (open) {
    if (item.repeats)
      face.badges.push({ text: `×${item.repeats.toLocaleString("en")}`, tone: "jv-times" });
    return face;
  }
  const summary = outline.summaryOf(item);
  (item.isGroup ? describeGroup : describeNode)(face, graph, item, summary);
  if (summary.failed) face.badges.push({ text: "raised", tone: "jv-bad" });
  return face;
}

/** The width of the first line. The numbers here follow graph.css. */
export function headerWidth(face: Face, isGroup: boolean): number {
  const badges = face.badges.reduce((sum, { text }) => sum + textWidth(text, "600 10px") + 18, 0);
  const aside = face.aside ? textWidth(face.aside) + 6 : 0;
  return textWidth(face.title, "600 12px") + aside + badges + (isGroup ? 38 : 23);
}

export function sizeOf(face: Face, isGroup: boolean): { width: number; height: number } {
  const lines = face.rows.map(({ name, shape }) => textWidth(`${name}${shape}`, "10px") + 36);
  if (face.detail) lines.push(textWidth(face.detail, "10px") + (isGroup ? 38 : 23));
  const width = Math.min(Math.max(headerWidth(face, isGroup), 48, ...lines), WIDEST_BOX);
  const body = lines.length ? lines.length * ROW_HEIGHT + 5 : 0;
  // An even width puts the wire in its middle on a whole pixel.
  return { width: width + (width % 2), height: HEADER_HEIGHT + body };
}
