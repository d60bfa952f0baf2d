/** Folds a group's contents until they are few enough to read: repeats, loose ops and chunks. */
import type { Frame, Graph } from "./data";
import { Item, type ItemKind, mix } from "./item";

const FEWEST_REPEATED_OPS = 12;
const LONGEST_PERIOD = 400;
const PERIODS_TRIED = 6;
const LONGEST_LINE = 28;
/** Users want to see their own ops, and seldom a library's. */
const FEWEST_LOOSE_OPS = { own: 9, library: 3 };
/** More items than this are cut into chunks, which bounds the work of one layout. */
const MOST_CHILDREN = 120;
const SMALLEST_CHUNK = 50;
const MOST_CHUNKS = 12;

function gather(kind: ItemKind, prefix: string, parts: Item[], title: string): Item {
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

/** `h.0` to `h.11` is `h.0–11`. */
function rangeName(first: string, last: string): string {
  if (first === last) return first;
  const stem = first.replace(/\d+$/, "");
  return last.startsWith(stem) ? `${first}–${last.slice(stem.length)}` : `${first} – ${last}`;
}

/** A short call of the user's that made all these nodes, such as `optimiser.step()`, or "". */
function commonLine(parts: Item[], graph: Graph): string {
  const frame = graph.frames[graph.stack[parts[0].node]];
  const isShared = parts.every(
    ({ node, scope }) => scope < 0 && graph.frames[graph.stack[node]] === frame,
  );
  const text = frame && isShared && graph.files[frame.file].own ? graph.textOf(frame) : "";
  return /^[\w.]+\(.*\)$/.test(text) && text.length <= LONGEST_LINE ? text : "";
}

function repeatOf(parts: Item[], period: number, graph: Graph): Item {
  const repeat = gather("repeat", `repeat${period}`, parts, "loop");
  const [first, last] = [parts[0], parts[parts.length - 1]];
  const nameOf = (part: Item) => {
    if (part.scope < 0) return part.title || graph.titleOf(part.node);
    const { name, type } = graph.describeScope(part.scope);
    return type || name;
  };
  repeat.repeats = parts.length / period;
  if (period === 1 && first.scope >= 0) {
    const [from, to] = [graph.describeScope(first.scope), graph.describeScope(last.scope)];
    repeat.title = rangeName(from.name, to.name) || from.type;
    repeat.aside = from.name && from.type;
  } else if (period === 1) {
    repeat.title = nameOf(first);
    repeat.aside = commonLine(parts.slice(0, 1), graph);
  } else {
    const unit = parts.slice(0, period);
    const named = unit.some((part) => part.scope >= 0) ? unit.filter((p) => p.scope >= 0) : unit;
    const names = [...new Set(named.map(nameOf))];
    const listed = names.slice(0, 3).join(", ") + (names.length > 3 ? ", …" : "");
    repeat.aside = commonLine(unit, graph) || listed;
  }
  return repeat;
}

function passesOf(repeat: Item): Item[] {
  const period = repeat.parts.length / repeat.repeats;
  if (period === 1) return repeat.parts;
  return Array.from({ length: repeat.repeats }, (_, pass) => {
    const parts = repeat.parts.slice(pass * period, (pass + 1) * period);
    return gather("run", `pass${period}`, parts, `pass ${pass}`);
  });
}

/** The period and count of the repeat at `start` that covers the most. */
function longestRepeat(signatures: Int32Array, next: Int32Array, start: number) {
  const best = { period: 1, count: 1, end: start + 1 };
  let again = next[start];
  for (let tried = 0; tried < PERIODS_TRIED && again > 0; tried++, again = next[again]) {
    const period = again - start;
    if (period > LONGEST_PERIOD) break;
    let end = again;
    while (end < signatures.length && signatures[end] === signatures[end - period]) end++;
    const count = Math.floor((end - start) / period);
    if (count > 1 && period * count > best.period * best.count) {
      best.period = period;
      best.count = count;
      best.end = end;
    }
    if (end === signatures.length) break;
  }
  return best;
}

/** Outermost first. */
function framesAt(part: Item, graph: Graph): Frame[] {
  while (part.scope < 0 && part.isGroup) part = part.parts[0];
  const stack = part.scope < 0 ? graph.stack[part.node] : graph.describeScope(part.scope).site;
  return graph.framesOf(stack).reverse();
}

/**
 * Where in one period a pass begins: after the outermost, longest jump back in the source. If a
 * loop's first pass differs from the others, the likeness starts in the middle of it.
 */
function topOfLoop(period: Item[], graph: Graph): number {
  const stacks = period.map((part) => framesAt(part, graph));
  let best = { at: 0, depth: Infinity, lines: 0 };
  stacks.forEach((frames, at) => {
    const before = stacks.at(at - 1) ?? [];
    const depth = frames.findIndex((frame, level) => frame !== before[level]);
    const [from, to] = [before[depth], frames[depth]];
    if (!from || from.function !== to.function || from.line <= to.line) return;
    const lines = from.line - to.line;
    if (depth < best.depth || (depth === best.depth && lines > best.lines))
      best = { at, depth, lines };
  });
  return best.at;
}

function foldRepeats(parts: Item[], graph: Graph, isForward: (part: Item) => boolean): Item[] {
  const signatures = new Int32Array(parts.length);
  const next = new Int32Array(parts.length);
  const seen = new Map<number, number>();
  for (let index = parts.length - 1; index >= 0; index--) {
    signatures[index] = parts[index].signature;
    next[index] = seen.get(signatures[index]) ?? 0;
    seen.set(signatures[index], index);
  }
  const folded: Item[] = [];
  for (let start = 0; start < parts.length;) {
    const repeat = longestRepeat(signatures, next, start);
    const { period } = repeat;
    let { count } = repeat;
    if (period > 1 && count > 3 && isForward(parts[start])) {
      const shift = topOfLoop(parts.slice(start, start + period), graph);
      folded.push(...parts.slice(start, (start += shift)));
      count = Math.floor((repeat.end - start) / period);
    }
    const end = start + period * count;
    const enough = count > 2 || (count === 2 && period === 1 && parts[start].levels > 0);
    if (enough && parts[end - 1].end - parts[start].start >= FEWEST_REPEATED_OPS) {
      folded.push(repeatOf(parts.slice(start, end), period, graph));
      start = end;
    } else {
      folded.push(parts[start++]);
    }
  }
  return folded;
}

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
  for (const part of parts) {
    if (part.kind === "node" && part.scope < 0 && graph.callOf(part.node).kind !== "input") {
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
function chunk(parts: Item[], noun: string, offset: number): Item[] {
  if (parts.length <= (offset < 0 ? MOST_CHILDREN : SMALLEST_CHUNK)) return parts;
  let size = SMALLEST_CHUNK;
  while (parts.length > size * MOST_CHUNKS) size *= 10;
  const chunks: Item[] = [];
  for (let start = 0; start < parts.length; start += size) {
    const slice = parts.slice(start, start + size);
    const first = Math.max(offset, 0) + start;
    const range = [first, first + slice.length - 1].map((n) => n.toLocaleString("en"));
    const item = gather("run", `chunk${size}`, slice, `${noun} ${range.join("–")}`);
    item.chunk = { noun, offset: first };
    chunks.push(item);
  }
  return chunks;
}

export function fold(group: Item, graph: Graph, order: number[]): Item[] {
  const isForward = (part: Item) => !graph.callOf(order[part.start]).stage;
  if (group.chunk) return chunk(group.parts, group.chunk.noun, group.chunk.offset);
  if (group.kind === "repeat") return chunk(passesOf(group), "passes", -1);
  let parts = group.parts.slice(0, group.parts.findLastIndex(({ kind }) => kind !== "result") + 1);
  const results = group.parts.slice(parts.length);
  // A second round finds the loop around an inner loop.
  for (let round = 0, before = Infinity; round < 2 && parts.length < before; round++) {
    before = parts.length;
    parts = foldRepeats(parts, graph, isForward);
  }
  if (parts.some((part) => part.levels > 1)) parts = foldLooseOps(parts, graph);
  return [...chunk(parts, "steps", -1), ...results];
}
