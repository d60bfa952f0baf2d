/**
 * A loop of the user's over a list of modules, whose passes differ: an expert that got no token,
 * or a last stage that does not pool. Each pass is found by its source, since likeness would not.
 */
import type { Graph } from "./data";
import { gather, gatherRepeat, type Item } from "./item";
import { framesAt, modulesOf, namePasses, nameRepeat, numberingOf } from "./naming";
import type { Outline } from "./outline";
import { FEWEST_REPEATED_OPS, roleOfStages } from "./repeats";

const FEWEST_STAGES = 3;
const MOST_PARTS = 2000;

/** The outermost loop around a part in its own function, or "". */
function loopOf(part: Item, graph: Graph): string {
  const frame = part.role === "backward" ? undefined : framesAt(part, graph).at(-1);
  return frame?.loops ? `${frame.file}:${frame.loops[0][0]}:${frame.caller}` : "";
}

/** A pass begins wherever the first thing in the loop comes again. */
function splitPasses(parts: Item[], graph: Graph): Item[][] {
  const placeOf = ({ scope, signature }: Item) => {
    if (scope < 0) return signature;
    const { site, type, name } = graph.describeScope(scope);
    return `${site} ${type} ${name.replace(/\d+/g, "")}`;
  };
  const passes: Item[][] = [];
  for (const part of parts) {
    if (placeOf(part) === placeOf(parts[0])) passes.push([]);
    passes[passes.length - 1].push(part);
  }
  return passes;
}

function foldLoop(parts: Item[], outline: Outline): Item[] {
  const { graph } = outline;
  const passes = splitPasses(parts, graph).map((own, at) => {
    const pass = gather("run", "uneven", own, `pass ${at}`);
    pass.role = "pass";
    return pass;
  });
  const isEven = passes.every(({ parts: own }) => own.length === passes[0].parts.length);
  const names = modulesOf(parts, graph);
  const numbering = numberingOf(names);
  const numbered = names.filter((name) => numbering.has(name));
  const isOwn = ({ scope }: Item) => scope >= 0 && numbering.has(graph.describeScope(scope).name);
  const stages = passes.map((pass) => pass.parts.filter(isOwn)).filter((own) => own.length);
  const isShort = passes[passes.length - 1].end - passes[0].start < FEWEST_REPEATED_OPS;
  const isReused = new Set(numbered).size < numbered.length;
  if (isEven || isShort || isReused || stages.length < FEWEST_STAGES) return parts;
  const repeat = gatherRepeat("stages", passes, 1);
  repeat.role = roleOfStages(stages[0], stages[1], outline);
  nameRepeat(repeat, graph, parts, passes.find((pass) => pass.parts.some(isOwn))?.parts);
  namePasses(passes, graph);
  return [repeat];
}

export function foldUnevenLoops(parts: Item[], outline: Outline): Item[] {
  if (parts.length > MOST_PARTS || !parts.some(({ scope }) => scope >= 0)) return parts;
  const loops = parts.map((part) => loopOf(part, outline.graph));
  const folded: Item[] = [];
  for (let start = 0, end = 1; start < parts.length; start = end++) {
    while (loops[end] === loops[start]) end++;
    const stretch = parts.slice(start, end);
    folded.push(...(loops[start] ? foldLoop(stretch, outline) : stretch));
  }
  return folded;
}
