/** Tells a U-Net from other models: skips within skips, each of a smaller map than the last. */
import type { Bend } from "../layout";
import type { Graph } from "./data";
import { frameTitleWidth } from "./faces";
import type { Shape } from "./scene";
import { type Edge, largestOn } from "./wiring";

const FEWEST_LEVELS = 2;

/** Each other wire that passes boxes by needs a lane, and many would bury the U. */
const MOST_LANES = 6;
const MOST_STAGES = 80;

export interface Hourglass {
  /** The group's boxes, however deep. */
  stages: Shape[];
  /** The open groups within it, outer ones first. */
  frames: Shape[];
  bend: Bend;
}

function contentsOf(group: Shape): Shape[] {
  const found: Shape[] = [];
  const pending = [...(group.inside?.children ?? [])].reverse();
  for (let shape = pending.pop(); shape; shape = pending.pop()) {
    found.push(shape);
    pending.push(...[...(shape.inside?.children ?? [])].reverse());
  }
  return found;
}

/** Outermost first. */
function nestedSkips(graph: Graph, edges: Edge[], stages: Shape[]): [number, number][] {
  const places = new Map(stages.map((stage, at) => [stage, at]));
  const wires = edges.flatMap((edge) => {
    const [from, to] = [places.get(edge.from), places.get(edge.to)];
    if (from === undefined || to === undefined || edge.kind !== "data") return [];
    return [
      {
        from,
        to,
        isEarly: edge.strand.skip > 0,
        sizes: (largestOn(graph, edge)?.shape ?? []).map(Number),
      },
    ];
  });
  wires.sort((a, b) => a.from - b.from || b.to - a.to);
  const reached = stages.map(() => new Set<number>());
  const passedBy = stages.map(() => new Set<number>());
  for (const { from, to } of [...wires].reverse()) {
    reached[from].add(to);
    for (const later of reached[to]) for (const set of [reached, passedBy]) set[from].add(later);
  }
  const skips = wires.filter(
    ({ from, to, isEarly, sizes }) =>
      (isEarly || passedBy[from].has(to)) && stages[from].item.levels && sizes.length > 1,
  );
  const nests = skips.map((skip) => [skip]);
  skips.forEach((inner, at) => {
    skips.slice(0, at).forEach((outer, before) => {
      const isWithin = reached[outer.from].has(inner.from) && reached[inner.to].has(outer.to);
      const shrinks =
        inner.sizes.length === outer.sizes.length &&
        inner.sizes.some((size, axis) => size < outer.sizes[axis]);
      if (isWithin && shrinks && nests[before].length >= nests[at].length) {
        nests[at] = [...nests[before], inner];
      }
    });
  });
  const deepest = nests.reduce((a, b) => (b.length > a.length ? b : a), []);
  return deepest.map(({ from, to }) => [from, to]);
}

function countLanes(edges: Edge[], stages: Shape[], { down }: Bend): number {
  const needsLane = (edge: Edge) => {
    const [from, to] = [stages.indexOf(edge.from), stages.indexOf(edge.to)];
    if (from < 0 || to < 0) return from !== to;
    return to > from + 1 && from <= down === to <= down;
  };
  return new Set(edges.filter(needsLane).map(({ strand }) => strand)).size;
}

/** If a group is to be drawn as a U, how. */
export function findHourglass(graph: Graph, group: Shape, edges: Edge[]): Hourglass | null {
  const contents = contentsOf(group);
  const stages = contents.filter((shape) => !shape.inside);
  const levels = stages.length <= MOST_STAGES ? nestedSkips(graph, edges, stages) : [];
  if (levels.length < FEWEST_LEVELS) return null;
  const spanOf = ({ item }: Shape) => ({
    first: stages.findIndex((stage) => stage.item.start >= item.start),
    last: stages.findLastIndex((stage) => stage.item.end <= item.end),
  });
  // It bends between two of the group's own children, so that no frame goes round the bend.
  const spans = (group.inside?.children ?? []).map(spanOf);
  let [left, right] = levels[levels.length - 1].map((at) =>
    spans.findIndex(({ last }) => last >= at),
  );
  if (left === right) return null;
  const spare = (right - left - 1) >> 1;
  [left, right] = [left + spare, right - spare];
  if (right - left > 1 && group.inside?.children[left + 1].inside) left += 1;
  const frames = contents.filter((shape) => shape.inside);
  const bands = frames.map((frame) => ({ ...spanOf(frame), title: frameTitleWidth(frame.face) }));
  const bend = { down: spans[left].last, up: spans[right].first, levels, bands };
  return countLanes(edges, stages, bend) > MOST_LANES ? null : { stages, frames, bend };
}
