/** Names for repeats and their passes, in the words of the program: its modules and its loops. */
import { shorten } from "../base/format";
import { plainName } from "./categories";
import type { Frame, Graph } from "./data";
import type { Item } from "./item";

const LONGEST_LINE = 28;
const LONGEST_HEADER = 34;
const MOST_LISTED = 3;

/** For each name that differs from others only in a number: its text up to that, and the number. */
type Numbering = Map<string, [stem: string, number: number]>;

function listed(names: string[], separator = ", ", most = MOST_LISTED): string {
  const distinct = [...new Set(names)];
  return [...distinct.slice(0, most), ...(distinct.length > most ? ["…"] : [])].join(separator);
}

/** The names of the scopes among these parts. */
export function modulesOf(parts: Item[], graph: Graph): string[] {
  return parts
    .filter(({ scope }) => scope >= 0)
    .map(({ scope }) => graph.describeScope(scope).name);
}

export function numberingOf(names: string[]): Numbering {
  const families = new Map<string, string[][]>();
  for (const name of new Set(names)) {
    const pattern = name.replace(/\d+/g, "#");
    if (!families.has(pattern)) families.set(pattern, []);
    families.get(pattern)?.push(name.split(/(\d+)/));
  }
  const numbering: Numbering = new Map();
  for (const family of families.values()) {
    const at = family[0].findIndex((piece, at) => family.some((other) => other[at] !== piece));
    for (const pieces of at < 0 ? [] : family) {
      numbering.set(pieces.join(""), [pieces.slice(0, at).join(""), Number(pieces[at])]);
    }
  }
  return numbering;
}

/** Unlike `h.0` and `h.1`, `branch3` and `branch5` are no series. */
export function areNumberedInTurn(names: string[]): boolean {
  const numbers = [...numberingOf(names).values()].map(([, number]) => number);
  return numbers.every((number, at) => !at || Math.abs(number - numbers[at - 1]) === 1);
}

/** `h.0` to `h.11` is `h.0–11`. Names with no number of their own, as of a shared layer, are left out. */
function rangesOf(names: string[], numbering: Numbering): string[] {
  const stems = new Map<string, Set<number>>();
  for (const name of names.filter((name) => numbering.has(name))) {
    const [stem, number] = numbering.get(name) as [string, number];
    stems.set(stem, (stems.get(stem) ?? new Set<number>()).add(number));
  }
  return [...stems].map(([stem, set]) => {
    const numbers = [...set];
    const [first, last] = [numbers[0], numbers[numbers.length - 1]];
    if (numbers.length === 1) return `${stem}${first}`;
    // The layers of a `Sequential` that ran no op, such as dropout, leave gaps.
    const isSeries = !stem || Math.abs(last - first) + 1 === numbers.length;
    return stem + (isSeries ? `${first}–${last}` : listed(numbers.map(String), ", ", 4));
  });
}

/** The stack where a part was called, outermost first. */
export function framesAt(part: Item, graph: Graph): Frame[] {
  while (part.scope < 0 && part.isGroup) part = part.parts[0];
  const stack = part.scope < 0 ? graph.stack[part.node] : graph.describeScope(part.scope).site;
  return graph.framesOf(stack).reverse();
}

/** The header of the innermost loop of the user's around all these parts, or "". */
function loopAround(unit: Item[], graph: Graph): string {
  const loopsOf = (part: Item) =>
    framesAt(part, graph).flatMap(({ file, loops = [] }) =>
      loops.map(([line, header]) => ({ place: `${file}:${line}`, header })),
    );
  const [first, ...others] = unit.filter(({ role }) => role !== "backward").map(loopsOf);
  const shared = (first ?? []).filter(({ place }, at) =>
    others.every((loops) => loops[at]?.place === place),
  );
  return shared.at(-1)?.header ?? "";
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

/** What one pass holds: its modules and functions, or with none, its ops. */
function contentsOf(unit: Item[], graph: Graph): string[] {
  const nameOf = (part: Item) => {
    if (part.scope < 0) return part.title || plainName(graph.titleOf(part.node));
    const { name, type } = graph.describeScope(part.scope);
    return type || name;
  };
  const isShort = unit.length <= MOST_LISTED;
  const scopes = unit.filter((part) => part.scope >= 0);
  return (scopes.length && !isShort ? scopes : unit).map(nameOf);
}

/** A `Sequential`'s layers have only numbers for names, so there their classes lead. */
function nameByModules(item: Item, ranges: string[], unit: Item[], graph: Graph): void {
  const contents = listed(contentsOf(unit, graph), " → ");
  if (unit.length === 1) {
    [item.title, item.aside] = [listed(ranges), graph.describeScope(unit[0].scope).type];
  } else if (/^\d/.test(ranges[0])) [item.title, item.aside] = [contents, listed(ranges)];
  else [item.title, item.detail] = [listed(ranges, ", ", 2), contents];
}

/** `parts` is what all its passes hold, and `unit` what a typical one does. */
export function nameRepeat(
  repeat: Item,
  graph: Graph,
  parts = repeat.parts,
  unit = parts.slice(0, parts.length / repeat.repeats),
): void {
  if (repeat.role !== "loop") {
    const names = modulesOf(parts, graph);
    return nameByModules(repeat, rangesOf(names, numberingOf(names)), unit, graph);
  }
  const contents = listed(contentsOf(unit, graph));
  const line = commonLine(unit, graph);
  // A loop around the whole scope, or around a call that repeats within, is not this repeat's.
  const header = line ? "" : ownLoop(repeat, unit, graph);
  repeat.title = shorten(header, LONGEST_HEADER) || line || contents;
  const variables = unit.flatMap((part) => framesAt(part, graph).at(-1)?.statement?.variable || []);
  const isPlain = unit.every((part) => !part.levels);
  if (header || line)
    repeat.detail = isPlain && variables.length ? listed(variables, ", ", 5) : contents;
}

/** The loop that repeats a unit. One that an inner repeat is named for is taken already. */
function ownLoop(repeat: Item, unit: Item[], graph: Graph): string {
  const frame = framesAt(repeat, graph).at(-1);
  const header = loopAround(unit, graph);
  const isHere = unit.some((part) =>
    framesAt(part, graph)
      .at(-1)
      ?.loops?.some(([, text]) => text === header),
  );
  return frame && isHere ? header : "";
}

/** Passes through different modules are named for those: `downs.0`, not `pass 0`. */
export function namePasses(passes: Item[], graph: Graph): void {
  const names = passes.map(({ parts }) => modulesOf(parts, graph));
  const numbering = numberingOf(names.flat());
  passes.forEach((pass, at) => {
    const ranges = rangesOf(names[at], numbering);
    if (ranges.length) nameByModules(pass, ranges, pass.parts, graph);
  });
}
