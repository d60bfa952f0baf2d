/** Names ops for the user's variables, and in a long stretch makes one box of each statement. */
import { shorten } from "../base/format";
import type { Graph, Statement } from "./data";
import { carriedIn } from "./flows";
import { gather, type Item } from "./item";
import { framesAt } from "./naming";
import type { Outline } from "./outline";

/** So few ops are clearest one by one. */
const MOST_UNGROUPED_OPS = 8;
/** More come from a loop or a library, which one line of text would hide. */
const MOST_OPS_IN_A_STATEMENT = 30;
const LONGEST_CARRIED = 24;
/** A box says `sqrt(x)`, as the box of that op alone would. */
const LIBRARY_PREFIX = /(?<![\w.])(np|numpy|torch|F)\.(?=\w+\()/g;

/** One run of a statement. `place` tells it from those before and after. */
interface Stretch {
  place: string;
  statement?: Statement;
  parts: Item[];
}

const isLoose = ({ kind, scope }: Item) => kind === "node" && scope < 0;

/** The innermost statement of the user's that ran a part, within the scope around that. */
function statementOf(part: Item, graph: Graph): Omit<Stretch, "parts"> {
  while (part.scope < 0 && part.isGroup) part = part.parts[0];
  const isOp = part.scope < 0;
  if (isOp && graph.flows.size && graph.notes.get(part.node)?.port) return { place: "" };
  if (isOp && (graph.callOf(part.node).kind === "input" || graph.callOf(part.node).stage)) {
    return { place: "" };
  }
  const { site } = graph.describeScope(
    isOp ? graph.scope[part.node] : graph.scopeParent[part.scope],
  );
  let stack = isOp ? graph.stack[part.node] : graph.describeScope(part.scope).site;
  for (; stack >= 0 && stack !== site; stack = graph.frames[stack].caller) {
    const { statement, file, caller } = graph.frames[stack];
    if (statement) return { place: `${file}:${statement.line}:${caller}`, statement };
    if (graph.files[file].own) break;
  }
  return { place: "" };
}

function stretchesOf(parts: Item[], graph: Graph): Stretch[] {
  const stretches: Stretch[] = [];
  for (const part of parts) {
    const found = statementOf(part, graph);
    const last = stretches.at(-1);
    if (last?.place === found.place) last.parts.push(part);
    else stretches.push({ ...found, parts: [part] });
  }
  return stretches;
}

/** Whether a loop of the user's ran nothing but this statement, whose repeats are then its passes. */
function isWholeLoop(stretches: Stretch[], at: number, graph: Graph): boolean {
  const loopsOf = (stretch?: Stretch) =>
    (stretch && framesAt(stretch.parts[0], graph).at(-1)?.loops?.map(String)) ?? [];
  const loop = loopsOf(stretches[at]).at(-1);
  return !!loop && ![at - 1, at + 1].some((other) => loopsOf(stretches[other]).includes(loop));
}

function boxOf(statement: Statement, parts: Item[]): Item {
  const isOneOp = parts.length === 1 && !parts[0].isGroup;
  const item = isOneOp ? parts[0] : gather("run", "statement", parts);
  item.variable = statement.updates ? "" : statement.variable;
  item.title = statement.text.replace(LIBRARY_PREFIX, "");
  item.role = "statement";
  return item;
}

export function foldStatements(parts: Item[], outline: Outline): Item[] {
  const { graph, look, running, order } = outline;
  if (!look.layers) return parts;
  const isOp = (part: Item) => {
    const call = isLoose(part) ? graph.callOf(part.node) : undefined;
    // In the overview of a large graph, one such node stands for many lines.
    return call?.kind === "op" && !call.op.startsWith("group.");
  };
  const isLong = parts.filter(isOp).length > MOST_UNGROUPED_OPS;
  const stretches = stretchesOf(parts, graph);
  return stretches.flatMap(({ statement, parts }, at) => {
    const last = parts[parts.length - 1];
    const isUnfinished = running && last.end === order.length;
    if (!statement || isUnfinished || graph.notes.get(last.node)?.error) return parts;
    const { variable, text, collects } = statement;
    // `optimiser.step()` is one step to its caller, however many loops it has inside.
    const isInnerLoop = (part: Item) => part.role === "loop" && part.title === text;
    if (parts.some(isInnerLoop) && parts.every((part) => isLoose(part) || isInnerLoop(part))) {
      if (parts.length === 1 && isWholeLoop(stretches, at, graph)) return parts;
      for (const loop of parts.filter(isInnerLoop)) [loop.title, loop.detail] = [loop.detail, ""];
      return [boxOf(statement, parts)];
    }
    if (!isOp(last)) return parts;
    const isPlain = parts.every(isLoose) && parts.length <= MOST_OPS_IN_A_STATEMENT;
    if (isLong && isPlain && !collects && (variable || parts.length > 1))
      return [boxOf(statement, parts)];
    // In `a, b = …` the last op may have given either.
    const isWhole = !variable.includes(",") || graph.callOf(last.node).outputs.length > 1;
    if (!collects && isWhole) last.variable = variable;
    return parts;
  });
}

/** The variables that one pass of a loop hands to the next: "" if unnamed, and null if none. */
export function carriedBy(item: Item, outline: Outline): string | null {
  const { role, firstPasses, scope } = item;
  if (outline.graph.flows.get(scope)?.isFrame) {
    return carriedIn(outline.graph, outline.nodesOf(item), scope);
  }
  if ((role !== "loop" && role !== "rest") || !outline.look.layers || !firstPasses) return null;
  const { graph, order, position } = outline;
  const [first, second] = firstPasses;
  const read = order
    .slice(second[0].start, second[second.length - 1].end)
    .flatMap((node) => graph.inputsOf(node))
    .filter((node) => !outline.absorbed[node])
    .map((node) => position[outline.sourceOf(node)]);
  const givers = first.filter(
    ({ start, end }) =>
      read.some((at) => start <= at && at < end) && graph.callOf(order[start]).kind === "op",
  );
  const names = givers.flatMap(
    (part) => statementOf(part, graph).statement?.variable.replace(/\[.*/, "") || [],
  );
  return givers.length ? shorten([...new Set(names)].join(", "), LONGEST_CARRIED) : null;
}
