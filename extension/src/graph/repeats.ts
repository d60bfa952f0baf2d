/** Finds like things in a row: the blocks of a model, and the passes of a loop. */
import type { Graph } from "./data";
import { gatherRepeat, type Item, type Role } from "./item";
import { layerOf } from "./layers";
import { areNumberedInTurn, framesAt, modulesOf, nameRepeat } from "./naming";
import type { Outline } from "./outline";

export const FEWEST_REPEATED_OPS = 12;
const LONGEST_PERIOD = 400;
const PERIODS_TRIED = 6;
/** A `Sequential` of no more layers than this is clearest as it was written. */
const MOST_LISTED_LAYERS = 48;

interface Repeat {
  period: number;
  count: number;
  /** Where the likeness ends, which may be within a period. */
  end: number;
}

/** The period and count of the repeat at `start` that covers the most. */
function longestRepeat(signatures: Int32Array, next: Int32Array, start: number): Repeat {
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

/** After how many periods the same modules come again: 2 in `cell1, cell2, cell1, cell2`. Else 1. */
function roundOf(parts: Item[], start: number, { period, count }: Repeat, graph: Graph): number {
  if (count < 4) return 1;
  const namesAt = (pass: number) =>
    modulesOf(parts.slice(start + pass * period, start + (pass + 1) * period), graph).join();
  const first = namesAt(0);
  for (let pass = 1; pass <= count / 2; pass++) if (namesAt(pass) === first) return pass;
  return 1;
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

/** Whether anything that `earlier` gives reaches `later`. */
export function feeds({ graph, order }: Outline, earlier: Item, later: Item): boolean {
  const reached = new Set(order.slice(earlier.start, earlier.end));
  for (let at = earlier.end; at < later.end; at++) {
    if (!graph.inputsOf(order[at]).some((source) => reached.has(source))) continue;
    if (at >= later.start) return true;
    reached.add(order[at]);
  }
  return false;
}

/** The role of a repeat whose first two passes have these modules of their own. */
export function roleOfStages(first: Item[], second: Item[], outline: Outline): Role {
  const last = first[first.length - 1];
  return second.some((later) => feeds(outline, last, later)) ? "blocks" : "branches";
}

function roleOf([first, second]: Item[][], outline: Outline): Role {
  const { graph } = outline;
  const namesOf = (pass: Item[]) => new Set(modulesOf(pass, graph));
  const own = (pass: Item[], others: Set<string>) =>
    pass.filter(({ scope }) => scope >= 0 && !others.has(graph.describeScope(scope).name));
  const [earlier, later] = [own(first, namesOf(second)), own(second, namesOf(first))];
  return earlier.length && later.length ? roleOfStages(earlier, later, outline) : "loop";
}

function isWorthFolding(
  parts: Item[],
  period: number,
  siblings: number,
  outline: Outline,
): boolean {
  const { graph } = outline;
  const [first, last] = [parts[0], parts[parts.length - 1]];
  if (last.end - first.start < FEWEST_REPEATED_OPS) return false;
  const isLayer = ({ levels, scope }: Item) =>
    levels === 1 && scope >= 0 && /^\d+$/.test(graph.describeScope(scope).name);
  if (siblings <= MOST_LISTED_LAYERS && parts.every(isLayer)) return false;
  if (parts.length > 2 * period) return true;
  if (period > 1 || !first.levels || !areNumberedInTurn(modulesOf(parts, graph))) return false;
  return layerOf(outline, first) === null && roleOf([[first], [last]], outline) !== "branches";
}

export function foldRepeats(parts: Item[], outline: Outline): Item[] {
  const { graph, order } = outline;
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
    const period = repeat.period * roundOf(parts, start, repeat, graph);
    let count = Math.floor((repeat.end - start) / period);
    if (period > 1 && count > 3 && !graph.callOf(order[parts[start].start]).stage) {
      const shift = topOfLoop(parts.slice(start, start + period), graph);
      folded.push(...parts.slice(start, (start += shift)));
      count = Math.floor((repeat.end - start) / period);
    }
    const end = start + period * count;
    const repeated = count > 1 ? parts.slice(start, end) : null;
    if (repeated && isWorthFolding(repeated, period, parts.length, outline)) {
      const item = gatherRepeat("repeat", repeated, period);
      item.role = roleOf(item.firstPasses ?? [], outline);
      nameRepeat(item, graph);
      folded.push(item);
      start = end;
    } else {
      folded.push(parts[start++]);
    }
  }
  return folded;
}
