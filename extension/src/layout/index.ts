/**
 * A layered layout, top to bottom. Unlike a general one it leads wires through the borders of
 * nested drawings, and gives all readers of a value one trunk, which keeps high fan-out legible
 * and quick enough to redraw on the main thread while a graph grows.
 */
import { leftExtent, placeColumns, rightExtent } from "./columns";
import { assignRows, orderRows } from "./rows";
import type { Bend, Box, Layout, Link, Net, Point, Terminal, Vertex } from "./types";

export { layOutBent } from "./bent";
export { pathOf } from "./paths";
export type { Bend, Box, Layout, Net, Point, Terminal };

/** A wire leaves its box straight for this long, beside its label. */
const STUB = 14;
const ROW_GAP = 30;
const PORT_GAP = 12;
const ARRIVAL = 5;
const ENTRY_SPACING = 14;

function connect(nets: Net[], vertices: Vertex[], add: (row: number) => Vertex): Link[][][] {
  return nets.map(({ source, targets, faint = false, label = 0 }) => {
    const start = vertices[source.box];
    const trunk: Link[] = [];
    const link = (depth: number, to: Vertex, offset?: number): Link => {
      const from = depth ? trunk[depth - 1].to : start;
      const fromOffset = depth ? 0 : (source.offset ?? 0);
      const made = {
        from,
        to,
        fromOffset,
        toOffset: offset ?? 0,
        free: offset === undefined,
        faint,
      };
      from.below.push(made);
      to.above.push(made);
      return made;
    };
    return targets.map(({ box, offset }) => {
      const depth = vertices[box].row - start.row - 1;
      while (trunk.length < depth)
        trunk.push(link(trunk.length, add(start.row + trunk.length + 1)));
      if (trunk.length) trunk[0].to.overhang = label;
      return [...trunk.slice(0, depth), link(depth, vertices[box], offset)];
    });
  });
}

const startOf = (link: Link) => link.from.x + link.fromOffset;
const endOf = (link: Link) => link.to.x + link.toOffset;

/** Gives each wire into a box an entry of its own. A straight one keeps the middle. */
function spreadEntries(vertex: Vertex): void {
  const links = vertex.above.filter((link) => link.free).sort((a, b) => startOf(a) - startOf(b));
  if (links.length < 2) return;
  const straight = links.findIndex((link) => Math.abs(startOf(link) - vertex.x) < 1);
  const middle = straight < 0 ? (links.length - 1) / 2 : straight;
  const farthest = Math.max(middle, links.length - 1 - middle);
  const spacing = Math.min(ENTRY_SPACING, Math.max(0, leftExtent(vertex) - 8) / farthest);
  links.forEach((link, index) => (link.toOffset = (index - middle) * spacing));
}

function gapBelow(row: Vertex[], next: Vertex[]): number {
  const bend = row
    .flatMap((vertex) => vertex.below)
    .reduce((most, link) => Math.max(most, Math.abs(startOf(link) - endOf(link))), 0);
  const base = row[0].box?.pin ? PORT_GAP : next[0].box?.pin ? STUB + ARRIVAL : ROW_GAP;
  return Math.round(base + (bend < 1 ? 0 : Math.min(10 + bend / 14, 50)));
}

export function layOut(boxes: Box[], nets: Net[]): Layout {
  const rows: Vertex[][] = [];
  const add = (row: number, box: Box | null = null): Vertex => {
    const place = (rows[row] ??= []).length;
    const vertex = { box, row, place, overhang: box?.overhang ?? 0, x: 0, above: [], below: [] };
    rows[row].push(vertex);
    return vertex;
  };
  const vertices = assignRows(boxes, nets).map((row, index) => add(row, boxes[index]));
  const chains = connect(nets, vertices, add);
  orderRows(rows);
  placeColumns(rows);

  const left = rows.reduce((x, [first]) => Math.min(x, first.x - leftExtent(first)), Infinity);
  let width = 0;
  for (const vertex of rows.flat()) {
    vertex.x -= left;
    width = Math.max(width, vertex.x + rightExtent(vertex));
  }
  vertices.forEach(spreadEntries);

  const tops: number[] = [];
  const bottoms: number[] = [];
  rows.forEach((row, index) => {
    tops.push(index ? bottoms[index - 1] + gapBelow(rows[index - 1], row) : 0);
    bottoms.push(tops[index] + row.reduce((most, { box }) => Math.max(most, box?.height ?? 0), 0));
  });

  const route = (chain: Link[]): Point[] => {
    const { from } = chain[0];
    const points: Point[] = [{ x: startOf(chain[0]), y: tops[from.row] + (from.box?.height ?? 0) }];
    for (const link of chain) {
      if (!link.from.box && link.from.overhang) {
        const y = (tops[link.from.row] + bottoms[link.from.row]) / 2 + 4;
        points.push({ x: startOf(link), y, label: "beside" });
      }
      if (Math.abs(startOf(link) - endOf(link)) < 0.5) continue;
      const stub = rows[link.from.row][0].box?.pin ? 0 : STUB;
      points.push({ x: startOf(link), y: bottoms[link.from.row] + stub });
      points.push({ x: endOf(link), y: tops[link.to.row] - ARRIVAL });
    }
    const last = chain[chain.length - 1];
    return [...points, { x: endOf(last), y: tops[last.to.row] }];
  };
  return {
    width,
    height: bottoms.at(-1) ?? 0,
    corners: vertices.map((vertex) => ({ x: vertex.x - leftExtent(vertex), y: tops[vertex.row] })),
    routes: chains.map((net) => net.map(route)),
  };
}
