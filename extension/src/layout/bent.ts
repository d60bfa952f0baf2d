/**
 * A layout in the shape of a U: down the left, up the right, with skips straight across. Other
 * wires that pass boxes by run in lanes on the outside.
 */
import type { Band, Bend, Box, Layout, Net, Point } from "./types";

const ROW_GAP = 28;
const GUTTER = 110;
const LANE_GAP = 9;
const PORT_GAP = 14;
/** What a band's frame leaves free around its boxes. Their labels lie above and below. */
const RIM = { side: 12, top: 30, bottom: 8 };
const LABEL_HEIGHT = 12;

const covers = ({ first, last }: Band, at: number) => first <= at && at <= last;

/** How far the frames that end at a box reach above and below it. Of `within`, only its inner ones. */
function rimsOf(at: number, { bands, up }: Bend, within?: Band): { above: number; below: number } {
  const inner = bands.slice(within ? bands.indexOf(within) : 0);
  const [starts, ends] = (["first", "last"] as const).map(
    (end) => inner.filter((band) => band[end] === at).length,
  );
  const [over, under] = at < up ? [starts, ends] : [ends, starts];
  return { above: over * RIM.top, below: under && under * RIM.bottom + LABEL_HEIGHT };
}

/** How far each band reaches left and right of its column's middle. Its title ends before the wire. */
function widthsOf(boxes: Box[], bands: Band[]): [left: number, right: number][] {
  const widths: [number, number][] = [];
  for (let at = bands.length - 1; at >= 0; at--) {
    const { first, last, title } = bands[at];
    const halves = boxes.slice(first, last + 1).map(({ width }) => width / 2);
    const inner = widths.filter((_, other) => other > at && covers(bands[at], bands[other].first));
    const reach = (side: number) =>
      Math.max(...halves, ...inner.map((own) => own[side])) + RIM.side;
    widths[at] = [Math.max(reach(0), title), reach(1)];
  }
  return widths;
}

/** The top of each box, such that the two ends of each skip are level. */
function placeRows(boxes: Box[], count: number, bend: Bend, top: number) {
  const { down, up, levels } = bend;
  const tops: number[] = [];
  const left = Array.from({ length: down + 1 }, (_, at) => at);
  const right = Array.from({ length: count - up }, (_, at) => count - 1 - at);
  /** From the top of one box to the top of the one under it. */
  const step = (upper: number | undefined, lower: number) => {
    const { above } = rimsOf(lower, bend);
    if (upper === undefined) return above;
    const rims = above + rimsOf(upper, bend).below;
    return boxes[upper].height + (rims ? Math.max(rims + (above ? 20 : 14), ROW_GAP) : ROW_GAP);
  };
  const stack = (column: number[], from: number) => {
    for (let at = from; at < column.length; at++) {
      tops[column[at]] = (at ? tops[column[at - 1]] : top) + step(column[at - 1], column[at]);
    }
  };
  stack(left, 0);
  stack(right, 0);
  levels.forEach((ends, level) => {
    const middleOf = (at: number) => tops[at] + boxes[at].height / 2;
    const middle = Math.max(...ends.map(middleOf));
    [left, right].forEach((column, side) => {
      const shift = middle - middleOf(ends[side]);
      // What comes before the first skip stays beside it.
      for (const at of column.slice(level ? column.indexOf(ends[side]) : 0)) tops[at] += shift;
    });
  });
  const bottomOf = (at: number) => tops[at] + boxes[at].height + rimsOf(at, bend).below;
  const floor = Math.max(bottomOf(down), bottomOf(up)) + ROW_GAP - 6;
  if (up - down > 1) tops[down + 1] = floor - 8;
  return { tops, floor };
}

export function layOutBent(boxes: Box[], nets: Net[], bend: Bend): Layout {
  const { down, up } = bend;
  const count = boxes.filter((box) => !box.pin).length;
  const sideOf = (at: number) => (at <= down ? -1 : at >= up ? 1 : 0);
  const entries = boxes.filter((box) => box.pin === "top");
  const { tops, floor } = placeRows(boxes, count, bend, entries.length ? 2 * PORT_GAP : 0);
  const widths = widthsOf(boxes, bend.bands);
  /** How far a column reaches to the left (0) or right (1) of its middle. */
  const reachOf = (column: number, side: number) =>
    Math.max(
      0,
      ...boxes.slice(0, count).map(({ width }, at) => (sideOf(at) === column ? width / 2 : 0)),
      ...widths.map((own, at) => (sideOf(bend.bands[at].first) === column ? own[side] : 0)),
    );
  const [innerLeft, innerRight] = [reachOf(-1, 1), reachOf(1, 0)];
  const reach = Math.round(
    Math.max(innerLeft + innerRight + GUTTER, 2 * (reachOf(0, 0) + GUTTER)) / 2,
  );
  const gutter = [innerLeft - reach, reach - innerRight];
  const rimOf = (side: number) => reach + reachOf(side, side < 0 ? 0 : 1);
  const depth = up - down > 1 ? tops[down + 1] + boxes[down + 1].height : floor;
  const height = depth + (boxes.some((box) => box.pin === "bottom") ? PORT_GAP : 0);

  const upper = (at: number) => ({ x: sideOf(at) * reach, y: tops[at] });
  const lower = (at: number) => ({ ...upper(at), y: tops[at] + boxes[at].height });
  const flank = (at: number, side: number) => ({
    x: upper(at).x + (side * boxes[at].width) / 2,
    y: tops[at] + boxes[at].height / 2,
  });
  const lanes = new Map([-1, 1].map((side) => [side, new Map<Net, number>()]));
  const laneOf = (net: Net, side: number) => {
    const taken = lanes.get(side) as Map<Net, number>;
    if (!taken.has(net)) taken.set(net, side * (rimOf(side) + (taken.size + 1) * LANE_GAP));
    return taken.get(net) as number;
  };
  const ports = new Map<number, Point>();

  const enter = (net: Net, port: number, to: number): Point[] => {
    const isStraight = !to && net.targets.length === 1 && !ports.has(-1);
    if (isStraight) ports.set(-1, upper(0));
    const start = { x: isStraight ? -reach : to >= up ? 0 : laneOf(net, -1), y: 0 };
    const shared = ports.get(port) ?? start;
    ports.set(port, shared);
    if (isStraight) return [shared, upper(0)];
    const end: Point = { ...flank(to, -1), turn: "down-across" };
    return shared.x === start.x ? [shared, end] : [shared, { ...start, y: 2 * PORT_GAP }, end];
  };
  const leave = (net: Net, from: number, port: number): Point[] => {
    const side = sideOf(from) || 1;
    ports.set(port, { x: laneOf(net, side), y: height });
    return [flank(from, side), { ...(ports.get(port) as Point), turn: "across-down" }];
  };
  const join = (net: Net, from: number, to: number): Point[] => {
    const [start, end] = [sideOf(from), sideOf(to)];
    const isNext = to === from + 1 && !net.source.offset;
    const [out, over] = [lower(from), upper(from)];
    const stub: Point = { ...out, y: out.y + 13, label: "beside" };
    if (isNext && end < 0) return [out, stub, upper(to)];
    if (isNext && start > 0) return [over, { ...over, y: over.y - 5, label: "beside" }, lower(to)];
    if (isNext && !end) return [out, stub, { ...flank(to, -1), turn: "down-across" }];
    if (isNext && !start) {
      const side = flank(from, 1);
      const label: Point = { ...side, x: side.x + 44, label: "above" };
      return [side, label, { ...lower(to), turn: "across-down" }];
    }
    if (isNext) {
      const under: Point = { x: 0, y: floor, turn: "down-across" };
      return [out, stub, under, { ...lower(to), turn: "across-down" }];
    }
    if (start === end || !start || !end) {
      const side = start || end;
      const [a, b] = [flank(from, side), flank(to, side)];
      const lane: Point = { x: laneOf(net, side), y: (a.y + b.y) / 2, turn: "across-down" };
      return [a, lane, { ...b, turn: "down-across" }];
    }
    const [a, b] = [flank(from, 1), flank(to, -1)];
    const label: Point = { x: (gutter[0] + gutter[1]) / 2, y: a.y, label: "above" };
    if (Math.abs(a.y - b.y) < 1) return [a, label, { ...b, y: a.y }];
    // Beside the skip that arrives in the middle.
    const arrival = { ...b, y: b.y + (a.y < b.y ? -7 : 7) };
    return [a, { ...a, x: gutter[0] }, { ...arrival, x: gutter[1], turn: "across" }, arrival];
  };
  const routes = nets.map((net) =>
    net.targets.map(({ box }) => {
      const from = net.source.box;
      if (from >= count) return enter(net, from, box);
      return box >= count ? leave(net, from, box) : join(net, from, box);
    }),
  );

  const extent = (side: number) => rimOf(side) + (lanes.get(side)?.size ?? 0) * LANE_GAP;
  const shifted = <Placed extends Point>(point: Placed) => ({ ...point, x: point.x + extent(-1) });
  const cornerOf = ({ width }: Box, at: number) =>
    ports.get(at) ?? { x: upper(at).x - width / 2, y: tops[at] };
  const frameOf = (band: Band, at: number) => {
    const [highest, lowest] = band.first < up ? [band.first, band.last] : [band.last, band.first];
    const y = tops[highest] - rimsOf(highest, bend, band).above;
    const height = lower(lowest).y + rimsOf(lowest, bend, band).below - y;
    const [left, right] = widths[at];
    return { x: upper(highest).x - left, y, width: left + right, height };
  };
  return {
    frames: bend.bands.map(frameOf).map(shifted),
    width: extent(-1) + extent(1),
    height,
    corners: boxes.map(cornerOf).map(shifted),
    routes: routes.map((net) => net.map((route) => route.map(shifted))),
  };
}
