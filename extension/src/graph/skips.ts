/** Skip connections: values that leave a stage early, and pass the stages after it by. */
import type { Item } from "./item";
import type { Outline } from "./outline";

/** More than this are a bundle, as of a cache or of a loop's steps, and drawn as one. */
export const MOST_SKIPS = 6;

/** Whether the stages of a repeat each give to, or each take from, a place of their own outside it. */
export function hasSkips(outline: Outline, repeat: Item): boolean {
  const { graph, order, position, hidden, absorbed } = outline;
  if (repeat.role !== "blocks" || repeat.repeats > MOST_SKIPS + 1) return false;
  const stages = outline.children(repeat);
  const stageAt = (at: number) => stages.findIndex(({ start, end }) => start <= at && at < end);
  const isInside = (at: number) => repeat.start <= at && at < repeat.end;
  // For each op outside, the stages that it gives to or takes from.
  const [givers, takers] = [new Map<number, Set<number>>(), new Map<number, Set<number>>()];
  for (let at = repeat.start; at < order.length; at++) {
    if (hidden[order[at]] || graph.callOf(order[at]).stage) continue;
    for (const input of graph.inputsOf(order[at])) {
      const source = outline.sourceOf(input);
      const from = position[source];
      if (absorbed[source] || graph.callOf(source).kind !== "op") continue;
      if (from < 0 || isInside(from) === isInside(at)) continue;
      const [partners, outer, inner] = isInside(at) ? [givers, from, at] : [takers, at, from];
      partners.set(outer, (partners.get(outer) ?? new Set<number>()).add(stageAt(inner)));
    }
  }
  // The first stage takes the input and the last gives the output, skips or not.
  const stagesWithOwn = (partners: typeof givers) =>
    new Set([...partners.values()].flatMap((own) => (own.size === 1 ? [...own] : []))).size;
  return Math.max(stagesWithOwn(givers), stagesWithOwn(takers)) >= Math.max(2, stages.length - 1);
}
