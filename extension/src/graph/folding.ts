/** Folds a group's contents until they are few enough to read: repeats, loose ops and chunks. */
import { formatInteger, plural } from "../base/format";
import type { Graph } from "./data";
import { gather, gatherRepeat, type Item } from "./item";
import { namePasses } from "./naming";
import type { Outline } from "./outline";
import { feeds, foldRepeats } from "./repeats";
import { foldStatements } from "./statements";
import { foldUnevenLoops } from "./uneven";

/** Users want to see their own ops, and seldom a library's. */
const FEWEST_LOOSE_OPS = { own: 9, library: 3 };
/** More items than this are cut into chunks, which bounds the work of one layout. */
const MOST_CHILDREN = 120;
const SMALLEST_CHUNK = 50;
const MOST_CHUNKS = 12;

/** More branches than this are too wide to draw side by side. */
const MOST_BRANCHES = 8;

/** The innermost function that all these nodes ran in. */
function commonFunction(parts: Item[], graph: Graph): string {
  const names = (part: Item) =>
    graph.framesOf(graph.stack[part.node]).map((frame) => frame.function);
  const stacks = parts.slice(0, MOST_CHILDREN).map(names);
  const name = stacks[0].find((name) => stacks.every((stack) => stack.includes(name))) ?? "";
  return /^<|(^|\.)forward$/.test(name) ? "" : name;
}

/** Between the large blocks of a model, a stretch of small ops is bookkeeping. */
function foldLooseOps(parts: Item[], graph: Graph): Item[] {
  const folded: Item[] = [];
  let loose: Item[] = [];
  const flush = () => {
    const isOwn = loose.some(({ node }) => graph.files[graph.frames[graph.stack[node]]?.file]?.own);
    if (loose.length < FEWEST_LOOSE_OPS[isOwn ? "own" : "library"]) return folded.push(...loose);
    const names = [...new Set(loose.map((part) => graph.titleOf(part.node)))];
    const title = commonFunction(loose, graph) || `${names.slice(0, 2).join(", ")}, …`;
    return folded.push(gather("run", "loose", loose, title));
  };
  const isLoose = ({ kind, scope, node, variable }: Item) =>
    kind === "node" &&
    scope < 0 &&
    !variable &&
    graph.callOf(node).kind !== "input" &&
    !graph.notes.get(node)?.port &&
    !graph.notes.get(node)?.joins;
  for (const part of parts) {
    if (isLoose(part)) {
      loose.push(part);
    } else {
      flush();
      loose = [];
      folded.push(part);
    }
  }
  flush();
  return folded;
}

/** Chunks start at round numbers, so that they stay put while the graph grows. */
function chunk(parts: Item[], noun: string, offset: number, most: number): Item[] {
  if (parts.length <= most) return parts;
  let size = SMALLEST_CHUNK;
  while (parts.length > size * MOST_CHUNKS) size *= 10;
  const chunks: Item[] = [];
  for (let start = 0; start < parts.length; start += size) {
    const slice = parts.slice(start, start + size);
    const first = offset + start;
    const range = [first, first + slice.length - 1].map(formatInteger);
    const item = gather("run", `chunk${size}`, slice, `${noun} ${range.join("–")}`);
    item.chunk = { noun, offset: first };
    chunks.push(item);
  }
  return chunks;
}

function foldSteps(parts: Item[], outline: Outline): Item[] {
  parts = foldUnevenLoops(parts, outline);
  // A second round finds the loop around an inner loop.
  for (let round = 0, before = Infinity; round < 2 && parts.length < before; round++) {
    before = parts.length;
    parts = foldRepeats(parts, outline);
  }
  parts = foldStatements(parts, outline);
  if (parts.some((part) => part.levels > 1)) parts = foldLooseOps(parts, outline.graph);
  return chunk(parts, "steps", 0, MOST_CHILDREN);
}

function passesOf(repeat: Item, graph: Graph): Item[] {
  const period = repeat.parts.length / repeat.repeats;
  if (period === 1) return repeat.parts;
  const first = repeat.role === "rest" ? 1 : 0;
  const passes = Array.from({ length: repeat.repeats }, (_, at) => {
    const parts = repeat.parts.slice(at * period, (at + 1) * period);
    const pass = gather("run", `pass${period}`, parts, `pass ${first + at}`);
    pass.role = "pass";
    return pass;
  });
  if (repeat.role !== "rest") namePasses(passes, graph);
  return passes;
}

/** A loop opens to its body, as its author wrote it once, and one box for the other passes. */
function foldLoop(loop: Item, outline: Outline): Item[] {
  const period = loop.parts.length / loop.repeats;
  const rest = gatherRepeat("rest", loop.parts.slice(period), period);
  rest.title = plural(rest.repeats, "more pass", "more passes");
  rest.role = "rest";
  return [...foldSteps(loop.parts.slice(0, period), outline), rest];
}

/** Branches often add to one total in turn. With that in their boxes they would look like a chain. */
function detachTotals(passes: Item[], outline: Outline): Item[] {
  const isFull = (pass: Item) => pass.parts.some(({ scope }) => scope >= 0);
  const [first, second] = passes.filter(isFull);
  const own = second.parts.findIndex((part) => feeds(outline, first, part));
  if (own < 1) return passes;
  const totals = passes.map((pass) => pass.parts.splice(own));
  namePasses(passes, outline.graph);
  return passes.flatMap((pass, at) => {
    pass.end = pass.parts[pass.parts.length - 1].end;
    return [own > 1 ? pass : pass.parts[0], ...foldSteps(totals[at], outline)];
  });
}

function foldPasses(repeat: Item, outline: Outline): Item[] {
  if (repeat.role === "loop" && repeat.repeats > 2) return foldLoop(repeat, outline);
  const passes = passesOf(repeat, outline.graph);
  if (repeat.role === "branches" && passes.length <= MOST_BRANCHES && passes[0].role === "pass") {
    return detachTotals(passes, outline);
  }
  return chunk(passes, "passes", repeat.role === "rest" ? 1 : 0, MOST_CHILDREN);
}

export function fold(group: Item, outline: Outline): Item[] {
  if (group.chunk) return chunk(group.parts, group.chunk.noun, group.chunk.offset, SMALLEST_CHUNK);
  if (group.kind === "repeat") return foldPasses(group, outline);
  if (group.role === "statement") return foldRepeats(group.parts, outline);
  const steps = group.parts.findLastIndex(({ kind }) => kind !== "result") + 1;
  return [...foldSteps(group.parts.slice(0, steps), outline), ...group.parts.slice(steps)];
}
