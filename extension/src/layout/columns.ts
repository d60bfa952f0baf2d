/** Horizontal positions. Vertices are chained into rigid columns, so that wires run straight. */
import type { Link, Vertex } from "./types";

const BOX_GAP = 22;
const BOX_TO_WIRE_GAP = 16;
const WIRE_GAP = 9;
const SNAP = 16;
const ROUNDS = 24;

interface Column {
  x: number;
  /** The least distance to each column that it touches. */
  left: Map<Column, number>;
  right: Map<Column, number>;
  /** The distance to another column at which a wire between them would be straight. */
  pulls: { other: Column; distance: number; weight: number }[];
}

interface Member {
  column: Column;
  shift: number;
}

const isSolid = (vertex: Vertex) => !!vertex.box && !vertex.box.pin;
export const leftExtent = (vertex: Vertex) => (vertex.box?.width ?? 0) / 2;
export const rightExtent = (vertex: Vertex) => leftExtent(vertex) + vertex.overhang;

/** For each vertex, how much box lies on the heaviest path that reaches it from one side. */
function pathWeights(rows: Vertex[][], neighbours: (vertex: Vertex) => Vertex[]) {
  const weights = new Map<Vertex, number>();
  for (const vertex of rows.flat()) {
    const before = neighbours(vertex).reduce((most, v) => Math.max(most, weights.get(v) ?? 0), 0);
    weights.set(vertex, before + (vertex.box?.height ?? 0));
  }
  return (vertex: Vertex) => weights.get(vertex) ?? 0;
}

function offCentre(link: Link, siblings: Link[], end: "from" | "to"): number {
  const mean = siblings.reduce((sum, sibling) => sum + sibling[end].place, 0) / siblings.length;
  return Math.abs(link[end].place - mean);
}

/** Trunks go straight first, then the graph's spine, then whatever else crosses neither. */
function chainColumns(rows: Vertex[][]): Map<Vertex, Member> {
  const before = pathWeights(rows, (vertex) => vertex.above.map((link) => link.from));
  const after = pathWeights([...rows].reverse(), (vertex) => vertex.below.map((link) => link.to));
  const claim = (link: Link) => {
    const { from, to } = link;
    if (!from.box && !to.box) return 1e9;
    const lopsided = offCentre(link, from.below, "to") + offCentre(link, to.above, "from");
    const spine = (before(from) + after(to)) / 40;
    return (link.faint ? -1e6 : 0) + (from.box && to.box ? 1e3 : 0) + spine - lopsided;
  };
  const members = new Map<Vertex, Member>();
  for (const row of rows) {
    const links = row.flatMap((vertex) => vertex.above).map((link) => [link, claim(link)] as const);
    const straight: Link[] = [];
    for (const [link] of links.sort((a, b) => b[1] - a[1])) {
      const { from, to } = link;
      const clashes = (other: Link) =>
        (other.from.place - from.place) * (other.to.place - to.place) <= 0;
      const upper = members.get(from);
      if (!upper || straight.some(clashes)) continue;
      straight.push(link);
      members.set(to, {
        column: upper.column,
        shift: upper.shift + link.fromOffset - link.toOffset,
      });
    }
    for (const vertex of row.filter((vertex) => !members.has(vertex))) {
      const column = { x: 0, left: new Map(), right: new Map(), pulls: [] };
      members.set(vertex, { column, shift: 0 });
    }
  }
  return members;
}

function relate(rows: Vertex[][], member: (vertex: Vertex) => Member): void {
  for (const row of rows) {
    row.forEach((vertex, place) => {
      const own = member(vertex);
      for (const link of vertex.below) {
        const { column, shift } = member(link.to);
        if (column === own.column) continue;
        const distance = shift + link.toOffset - own.shift - link.fromOffset;
        const weight = link.faint ? 0.2 : 1;
        own.column.pulls.push({ other: column, distance, weight });
        column.pulls.push({ other: own.column, distance: -distance, weight });
      }
      if (place === 0) return;
      const neighbour = row[place - 1];
      const { column, shift } = member(neighbour);
      const solids = Number(isSolid(vertex)) + Number(isSolid(neighbour));
      const gap = [WIRE_GAP, BOX_TO_WIRE_GAP, BOX_GAP][solids];
      const needed = shift + rightExtent(neighbour) + gap + leftExtent(vertex) - own.shift;
      const distance = Math.max(needed, own.column.left.get(column) ?? -Infinity);
      own.column.left.set(column, distance);
      column.right.set(own.column, distance);
    });
  }
}

function leftToRight(columns: Set<Column>): Column[] {
  const waiting = new Map([...columns].map((column) => [column, column.left.size]));
  const sorted = [...columns].filter((column) => !column.left.size);
  for (const column of sorted) {
    for (const next of column.right.keys()) {
      waiting.set(next, (waiting.get(next) ?? 0) - 1);
      if (!waiting.get(next)) sorted.push(next);
    }
  }
  return sorted;
}

function slack(column: Column): [number, number] {
  let [low, high] = [-Infinity, Infinity];
  for (const [other, distance] of column.left) low = Math.max(low, other.x + distance);
  for (const [other, distance] of column.right) high = Math.min(high, other.x - distance);
  return [low, high];
}

export function placeColumns(rows: Vertex[][]): void {
  const members = chainColumns(rows);
  const member = (vertex: Vertex) => members.get(vertex) as Member;
  relate(rows, member);
  const columns = leftToRight(new Set([...members.values()].map(({ column }) => column)));
  const reversed = [...columns].reverse();

  // Packed to the left and packed to the right are both valid, and so is their mean.
  const packedLeft = columns.map((column) => (column.x = Math.max(0, slack(column)[0])));
  for (const column of reversed) column.x = Math.min(0, slack(column)[1]);
  columns.forEach((column, index) => (column.x = (column.x + packedLeft[index]) / 2));

  for (let round = 0; round < ROUNDS; round++) {
    for (const column of round % 2 ? reversed : columns) {
      let [sum, total] = [0, 0.01]; // a slight pull to the middle holds loose columns in
      for (const { other, distance, weight } of column.pulls) {
        sum += (other.x + distance) * weight;
        total += weight;
      }
      const [low, high] = slack(column);
      column.x = Math.min(Math.max(sum / total, low), high);
    }
  }
  // A wire that is nearly straight looks like a mistake.
  for (const column of columns) {
    const [low, high] = slack(column);
    const straight = column.pulls.map(({ other, distance }) => other.x + distance);
    const near = (x: number) => low <= x && x <= high && Math.abs(x - column.x) < SNAP;
    column.x = straight.find(near) ?? column.x;
  }
  for (const [vertex, { column, shift }] of members) vertex.x = Math.round(column.x + shift);
}
