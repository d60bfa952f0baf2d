/** What a box says, and how large that makes it. */
import { formatCount, formatInteger, plural, shorten } from "../base/format";
import { type Category, categoryOf, plainName } from "./categories";
import { type Graph, shapeText } from "./data";
import { portText, runsText } from "./flows";
import type { Item } from "./item";
import { layerOf, settingsOfOp } from "./layers";
import type { Outline } from "./outline";
import type { Summary } from "./summary";
import { textWidth } from "./text";

export interface Face {
  /** Decides its form: a node's kind, an item's, or `failed`. */
  form: string;
  category: Category | null;
  /** The user's name for what it gives, which goes before the title. */
  variable: string;
  title: string;
  /** Whether the title is the user's code or follows a variable, and so is not bold. */
  isCode: boolean;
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
export const ROW_HEIGHT = 15;
const WIDEST_BOX = 340;
const MOST_ROWS = 4;
/** A layer whose name and settings have more letters than this gets a second line. */
const LONGEST_LAYER_LINE = 26;
const LONGEST_DETAIL = 40;
const BY_IMPORTANCE: Category[] = ["product", "attention", "norm", "activation", "reduction"];

/** An item's name, and a quieter word to go beside it. */
export function namesOf(graph: Graph, item: Item): [string, string] {
  if (item.scope === 0) return [graph.name || "graph", ""];
  if (item.scope < 0) return [item.title || graph.titleOf(item.node), item.aside];
  const { name, type } = graph.describeScope(item.scope);
  const label = graph.flows.get(item.scope)?.label;
  if (label) return [name, label === `/${name}` ? "" : shorten(label, LONGEST_LAYER_LINE)];
  // The parts of a `Sequential` have only numbers for names.
  if (type && /^\d+$/.test(name)) return [type, name];
  return name && name !== type ? [name, type] : [type || "scope", ""];
}

/** `×12`, or "" where it is no repeat or its name has the count. */
export const timesOf = ({ repeats, role }: Item) =>
  repeats && role !== "rest" ? `×${formatInteger(repeats)}` : "";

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
  if (note?.port) {
    [face.form, face.category] = ["input", null];
    face.aside ||= portText(graph, item.node);
  }
  if (note?.detail) face.detail = note.detail;
  if (note?.error) {
    face.detail = call.operands.map(([, type]) => shapeText(graph.types[type])).join(", ");
  }
}

const mainCategory = ({ categories }: Summary) =>
  BY_IMPORTANCE.find((category) => categories.has(category)) ?? "arithmetic";

/** A norm or activation that is written out in simple ops is known by its name alone. */
const categoryOfClass = (type: string) =>
  (["norm", "activation"] as const).find((category) => category === categoryOf(`module.${type}`));

/** `conv1` and `Conv2d 3→64, 7×7, stride 2`. A number is no name, so there the class leads. */
function describeLayer(face: Face, graph: Graph, item: Item, summary: Summary, settings: string) {
  const { name, type } = graph.describeScope(item.scope);
  const isNamed = /\D/.test(name) && name !== type;
  const description = [isNamed && type, settings].filter(Boolean).join(" ");
  face.title = isNamed ? name : type;
  const isLong = isNamed && name.length + description.length > LONGEST_LAYER_LINE;
  [face.aside, face.detail] = isLong ? ["", description] : [description, ""];
  const byOps = item.isGroup ? mainCategory(summary) : graph.callOf(item.node).category;
  face.category = categoryOfClass(type) ?? byOps;
  // The settings stand for its own weights, but not for an array from elsewhere.
  const isForeign = (node: number) =>
    !/\.|'\]\['/.test(graph.titleOf(node)) && graph.typeOf(node)?.size;
  face.rows = weightRows(graph, settings ? summary.weights.filter(isForeign) : summary.weights);
}

function describeGroup(face: Face, graph: Graph, item: Item, summary: Summary): void {
  const { ops, parameters, constants, categories, weights } = summary;
  // A layer with its own weights reads best as one op would.
  const isLayer = item.kind === "scope" && item.levels === 1 && weights.length > 0;
  if (
    (isLayer && weights.length <= MOST_ROWS && !graph.flows.has(item.scope)) ||
    (item.role === "statement" && !item.parts.some((part) => part.isGroup))
  ) {
    const type = isLayer ? graph.describeScope(item.scope).type : "";
    face.category = categoryOfClass(type) ?? mainCategory(summary);
    face.rows = weightRows(graph, weights);
    return;
  }
  const facts = [
    ops ? plural(ops, "op") : plural(item.length, "node"),
    parameters && `${formatCount(parameters)} params`,
    constants && plural(constants, "constant"),
  ];
  face.detail ||= facts.filter(Boolean).join(" · ");
  face.shares = [...categories].sort(([a], [b]) => a.localeCompare(b));
}

export function faceOf(outline: Outline, item: Item, open: boolean): Face {
  const { graph } = outline;
  const [title, aside] = namesOf(graph, item);
  const blank = { category: null, badges: [], detail: "", rows: [], shares: [] };
  const { variable } = item;
  const isCode = !!variable || item.role === "statement";
  const face: Face = { ...blank, form: item.kind, variable, title, isCode, aside };
  if (item.kind === "result") {
    const count = graph.results[item.node][1].length;
    return { ...face, aside: count > 1 ? plural(count, "array") : "" };
  }
  if (item.role === "backward" || item.role === "statement") face.form = item.role;
  if (timesOf(item)) face.badges.push({ text: timesOf(item), tone: "jv-times" });
  const runs = runsText(graph, item.scope);
  if (runs) face.badges.push({ text: runs, tone: /^(not|0)/.test(runs) ? "" : "jv-times" });
  if (open) return face;
  face.detail = shorten(item.detail, LONGEST_DETAIL);
  const summary = outline.summaryOf(item);
  const { guards, escapes, failed } = summary;
  if (item.isGroup && guards) face.badges.push({ text: plural(guards, "guard"), tone: "jv-warn" });
  if (item.isGroup && escapes)
    face.badges.push({ text: plural(escapes, "escape"), tone: "jv-escape" });
  const settings = failed ? null : layerOf(outline, item);
  if (settings !== null) describeLayer(face, graph, item, summary, settings);
  else (item.isGroup ? describeGroup : describeNode)(face, graph, item, summary);
  if (outline.look.layers && face.form === "op" && settings === null) {
    const isStatement = item.role === "statement";
    face.title = isStatement ? item.title : plainName(face.title);
    if (!isStatement) face.aside ||= settingsOfOp(graph, item.node);
  }
  // A loop around one layer is that layer to its author.
  const [only, ...others] = (item.role === "loop" && item.firstPasses?.[0]) || [];
  const repeated = only && !others.length && layerOf(outline, only);
  if (repeated) face.detail = `${graph.describeScope(only.scope).type} ${repeated}`;
  if (failed) face.badges.push({ text: "raised", tone: "jv-bad" });
  return face;
}

export const titleFont = (face: Face) => (face.isCode ? "12px" : "600 12px");

/** The width of the first line. The numbers here follow graph.css. */
function headerWidth(face: Face, isGroup: boolean): number {
  const badges = face.badges.reduce((sum, { text }) => sum + textWidth(text, "600 10px") + 18, 0);
  const aside = face.aside ? textWidth(face.aside) + 6 : 0;
  const variable = face.variable ? textWidth(`${face.variable} =`, "600 12px") + 6 : 0;
  return variable + textWidth(face.title, titleFont(face)) + aside + badges + (isGroup ? 38 : 23);
}

export const frameTitleWidth = (face: Face) => Math.min(headerWidth(face, true), WIDEST_BOX);

export function sizeOf(face: Face, isGroup: boolean): { width: number; height: number } {
  const lines = face.rows.map(({ name, shape }) => textWidth(`${name}${shape}`, "10px") + 36);
  if (face.detail) lines.push(textWidth(face.detail, "10px") + (isGroup ? 38 : 23));
  const width = Math.min(Math.max(headerWidth(face, isGroup), 48, ...lines), WIDEST_BOX);
  const body = lines.length ? lines.length * ROW_HEIGHT + 5 : 0;
  // An even width puts the wire in its middle on a whole pixel.
  return { width: width + (width % 2), height: HEADER_HEIGHT + body };
}
