/** A graph as the browser holds it: columns for nodes, and tables for what they share. */
import { type Category, factsByName } from "./categories";
import { savedInVersion1 } from "./upgrade";

export type NodeKind = "input" | "constant" | "op" | "guard" | "escape";
/** Its name or "", its text or "" if it is nothing but arrays, and how many arrays it holds. */
export type Argument = [name: string, text: string, operands: number];

export interface ArrayType {
  dtype: string;
  shape: (number | string | null)[] | null;
  device: string;
  size: number;
}

/** All that the nodes of one op, with the same types and literals but for numbers, have in common. */
export interface CallRow {
  op: string;
  kind: NodeKind;
  stage: number;
  /** Their texts have blanks, which each node fills with this many `numbers` of its own. */
  args: Argument[];
  numbers?: number;
  /** For each operand: which output of its node it is, and its type. */
  operands: [output: number, type: number][];
  outputs: number[];
  /** How many write edges follow the operands among the node's links. */
  after: number;
  writes: boolean;
  /** Whether it ran on an accelerator. */
  onDevice?: boolean;
  flops: number;
  bytes: number;
}

/** With the facts of its op, which stored data may lack. */
export interface Call extends CallRow {
  name: string;
  category: Category;
  /** Whether the op is a view, copy or cast. */
  plumbing: boolean;
}

export interface Note {
  label?: string;
  error?: string;
  expected?: string;
  /** A second line for its box. */
  detail?: string;
  /** Bodies that are not drawn in place, as in older notebooks. */
  subgraphs?: GraphUpdate[];
  /** Whether it is a loop or branch, which reads the results of its bodies. */
  joins?: boolean;
  /** Of an input of a body: the node that it is in the next round, or the axis that it slices. */
  port?: { next: number | null; axis: number | null; reverse: boolean };
}

/** The scope of a loop or branch, of one of its bodies, or of both where it has only one. */
export interface Flow {
  role: "loop" | "branch" | "";
  isFrame: boolean;
  label?: string;
  /** Of a body, where that is known. */
  runs?: number;
}

export interface ScopeName {
  name: string;
  path: string;
  kind: "root" | "module" | "function" | "named";
  type: string;
  /** The stack where it was called, or -1. */
  site: number;
}

/** The statement of the user's that holds a line. */
export interface Statement {
  /** Its first. */
  line: number;
  /** "" if it assigns none. */
  variable: string;
  /** What it assigns, or else all of it. */
  text: string;
  /** Whether the variable gets a collection, and so more than the last op gave. */
  collects: boolean;
  /** Whether it is like `total += x`, whose text holds its variable. */
  updates: boolean;
}

export interface Frame {
  file: number;
  line: number;
  function: string;
  caller: number;
  statement?: Statement;
  /** The loops around it in its function, outermost first. */
  loops?: [line: number, header: string][];
}

export interface SourceFile {
  path: string;
  title: string;
  /** The user's own, not an installed package's. */
  own: boolean;
}

/** The rows that `jitviz.views.graph_table` appended. Ids are sent as differences. */
export interface GraphUpdate {
  name: string;
  call: number[];
  scope: number[];
  stack: number[];
  /** In tenths of a microsecond. */
  time: number[];
  forward: number[];
  links: number[];
  numbers?: string[];
  weights: number[];
  /** The weights that their library calls parameters, as opposed to buffers and other state. */
  learnt?: number[];
  notes: [node: number, note: Note][];
  calls: (Call | CallRow)[];
  types: ArrayType[];
  scopeParent: number[];
  scopeName: number[];
  scopeNames: ScopeName[];
  frames: Frame[];
  files: SourceFile[];
  lines: [file: number, line: number, text: string][];
  /** Each result's name, and the node and type of each array in it. */
  results: [name: string, values: [node: number, type: number][]][];
  /** All the nodes so far that only keep an op's output for autograd. Version 1 lacks it. */
  saved?: number[];
  /** Where bodies are drawn in place: the id by which Python knows each node, and their scopes. */
  ids?: number[];
  flows?: [scope: number, flow: Flow][];
}

/** Between a view's nodes and Python's ids, which differ where bodies are drawn in place. */
export class Ids {
  private nodes: Map<number, number>;

  constructor(private ids?: number[]) {
    this.nodes = new Map(ids?.map((id, node) => [id, node]));
  }

  of(nodes: number[]): number[] {
    const { ids } = this;
    return ids ? nodes.map((node) => ids[node]) : nodes;
  }

  nodesWith(ids: number[]): number[] {
    return this.ids ? ids.flatMap((id) => this.nodes.get(id) ?? []) : ids;
  }
}

const FIRST_BLANK = 0xe000;
const BLANKS = /[\ue000-\ue01f]/g;

export function shapeText({ shape }: ArrayType): string {
  if (!shape) return "?";
  return shape.length ? shape.map((length) => length ?? "?").join("×") : "scalar";
}

export function typeText(type: ArrayType): string {
  return `${type.dtype} ${shapeText(type)}${type.device === "cpu" ? "" : ` on ${type.device}`}`;
}

/** Makes room in one step, which is several times quicker than pushing. Returns the old length. */
function grow(column: unknown[], by: number): number {
  column.length += by;
  return column.length - by;
}

function extend<Row>(column: Row[], rows: Row[]): void {
  const first = grow(column, rows.length);
  for (let index = 0; index < rows.length; index++) column[first + index] = rows[index];
}

export class Graph {
  name = "";
  readonly call: number[] = [];
  readonly scope: number[] = [];
  readonly stack: number[] = [];
  /** In microseconds. */
  readonly time: number[] = [];
  /** The forward op of each backward op, or -1. */
  readonly forward: number[] = [];
  /** Node `n` reads the nodes `links[linkStart[n]]` up to `links[linkStart[n + 1]]`. */
  readonly links: number[] = [];
  readonly linkStart = [0];
  private numbers: string[] = [];
  /** Where each node's numbers start, as far as that was asked for. */
  private numberStart = [0];
  /** Weights, constants and views of them: these are drawn inside the nodes that read them. */
  readonly weights = new Set<number>();
  private learnt = new Set<number>();
  readonly notes = new Map<number, Note>();
  readonly calls: Call[] = [];
  readonly types: ArrayType[] = [];
  readonly scopeParent: number[] = [];
  readonly scopeName: number[] = [];
  readonly scopeNames: ScopeName[] = [];
  readonly frames: Frame[] = [];
  readonly files: (SourceFile & { lines: Map<number, string> })[] = [];
  results: GraphUpdate["results"] = [];
  /** Each keeps an op's output for autograd, and is drawn as a part of that op. */
  saved = new Set<number>();
  ids = new Ids();
  flows = new Map<number, Flow>();

  get size(): number {
    return this.call.length;
  }

  get hasBackward(): boolean {
    return this.calls.some((call) => call.stage > 0);
  }

  append(update: GraphUpdate): void {
    this.name = update.name;
    this.results = update.results;
    this.ids = new Ids(update.ids);
    this.flows = new Map(update.flows);
    for (const row of update.calls) {
      this.calls.push("category" in row ? row : { ...row, ...factsByName(row.op) });
    }
    this.appendNodes(update);
    for (const step of update.scopeParent) {
      this.scopeParent.push(step ? this.scopeParent.length - step : -1);
    }
    extend(this.stack, update.stack);
    extend(this.numbers, update.numbers ?? []);
    extend(this.types, update.types);
    extend(this.scopeName, update.scopeName);
    extend(this.scopeNames, update.scopeNames);
    extend(this.frames, update.frames);
    for (const file of update.files) this.files.push({ ...file, lines: new Map() });
    for (const [file, line, text] of update.lines) this.files[file].lines.set(line, text);
    for (const node of update.weights) this.weights.add(node);
    for (const node of update.learnt ?? []) this.learnt.add(node);
    for (const [node, note] of update.notes) {
      this.notes.set(node, { ...this.notes.get(node), ...note });
    }
    this.saved = update.saved ? new Set(update.saved) : savedInVersion1(this);
  }

  callOf(node: number): Call {
    return this.calls[this.call[node]];
  }

  argumentsOf(node: number): Argument[] {
    const { numberStart } = this;
    for (let before = numberStart.length - 1; before < node; before++) {
      numberStart.push(numberStart[before] + (this.callOf(before).numbers ?? 0));
    }
    const first = numberStart[node];
    const filled = (blank: string) => this.numbers[first + blank.charCodeAt(0) - FIRST_BLANK];
    return this.callOf(node).args.map(([name, text, arrays]) => [
      name,
      text.replace(BLANKS, filled),
      arrays,
    ]);
  }

  /** The nodes that this one reads: its operands' in order, then its write edges. */
  inputsOf(node: number): number[] {
    return this.links.slice(this.linkStart[node], this.linkStart[node + 1]);
  }

  readersOf(node: number): number[] {
    const readers: number[] = [];
    for (let reader = node + 1; reader < this.size; reader++) {
      for (let link = this.linkStart[reader]; link < this.linkStart[reader + 1]; link++) {
        if (this.links[link] === node && readers.at(-1) !== reader) readers.push(reader);
      }
    }
    return readers;
  }

  where(test: (node: number) => boolean): number[] {
    const found: number[] = [];
    for (let node = 0; node < this.size; node++) if (test(node)) found.push(node);
    return found;
  }

  /** The weight or constant that a node in `weights` is a view of. */
  weightOf(node: number): number {
    while (this.callOf(node).operands.length) node = this.links[this.linkStart[node]];
    return node;
  }

  /** Where no weight is known as learnt, as in NumPy, all count but gradients and optimisers' state. */
  isParameter(weight: number): boolean {
    if (this.learnt.size) return this.learnt.has(weight);
    const { op, kind } = this.callOf(weight);
    const isOutside = kind !== "op" && op !== "constant";
    return isOutside && !/\.grad$|\bstate\[/.test(this.notes.get(weight)?.label ?? "");
  }

  typeOf(node: number): ArrayType | undefined {
    return this.types[this.callOf(node).outputs[0]];
  }

  /** What to call a node: an array's name, or its op's. */
  titleOf(node: number): string {
    const call = this.callOf(node);
    const isArray = call.kind === "input" || call.kind === "constant";
    const note = isArray || this.flows.size ? this.notes.get(node) : undefined;
    return ((isArray || note?.port) && note?.label) || call.name;
  }

  describeScope(scope: number): ScopeName {
    return this.scopeNames[this.scopeName[scope]];
  }

  /** A scope and those around it, outermost first, without the root. */
  lineageOf(scope: number): number[] {
    const lineage: number[] = [];
    for (; scope > 0; scope = this.scopeParent[scope]) lineage.push(scope);
    return lineage.reverse();
  }

  /** Innermost first. NumPy's and PyTorch's own frames are left out. */
  framesOf(stack: number): Frame[] {
    const frames: Frame[] = [];
    for (; stack >= 0; stack = this.frames[stack].caller) frames.push(this.frames[stack]);
    return frames;
  }

  placeOf(frame: Frame): string {
    return `${this.files[frame.file].title}:${frame.line}`;
  }

  textOf(frame: Frame): string {
    return this.files[frame.file].lines.get(frame.line)?.trim() ?? "";
  }

  private appendNodes(update: GraphUpdate): void {
    const { scope, time, forward, links, linkStart, size: first } = this;
    const count = update.call.length;
    extend(this.call, update.call);
    for (const column of [scope, time, forward, linkStart]) grow(column, count);
    const firstLink = grow(links, update.links.length);
    for (let index = 0, link = 0; index < count; index++) {
      const node = first + index;
      const { operands, after } = this.calls[update.call[index]];
      scope[node] = (node ? scope[node - 1] : 0) + update.scope[index];
      time[node] = update.time[index] / 10;
      forward[node] = update.forward[index] ? node - update.forward[index] : -1;
      for (const end = link + operands.length + after; link < end; link++) {
        links[firstLink + link] = node - update.links[link];
      }
      linkStart[node + 1] = firstLink + link;
    }
  }
}
