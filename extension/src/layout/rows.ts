/** Which row each box goes in, and the order within rows. */
import type { Box, Net, Vertex } from "./types";

/** More boxes than this wrap to the next row, so that independent ops make no endless band. */
const WIDEST_ROW = 8;
const SWEEPS = 12;

export function assignRows(boxes: Box[], nets: Net[]): number[] {
  const sources: number[][] = boxes.map(() => []);
  const readers: number[][] = boxes.map(() => []);
  const wired = new Set<number>();
  /** The sources whose wires to a box need a row between, for a label. */
  const labelled: number[][] = boxes.map(() => []);
  for (const { source, targets, label } of nets) {
    for (const { box } of targets) {
      if (label) labelled[box].push(source.box);
      wired.add(box).add(source.box);
      if (!boxes[source.box].pin) sources[box].push(source.box);
      if (!boxes[box].pin) readers[source.box].push(box);
    }
  }
  const rows = boxes.map(() => 0);
  const filled = new Array<number>(2 * boxes.length + 2).fill(0);
  boxes.forEach((box, index) => {
    if (box.pin) return;
    let row = sources[index].reduce((lowest, source) => Math.max(lowest, rows[source]), 0) + 1;
    for (const source of labelled[index]) row = Math.max(row, rows[source] + 2);
    // A box with no wires goes beside the one before it.
    if (index && !wired.has(index)) row = Math.max(rows[index - 1], 1);
    while (filled[row] >= WIDEST_ROW) row += 1;
    rows[index] = row;
    filled[row] += 1;
  });
  const held = new Set([
    ...labelled.flat(),
    ...boxes.flatMap((box, at) => (box.abreast ? [at] : [])),
  ]);
  // A side branch belongs next to what reads it, not at the top.
  for (let index = boxes.length - 1; index >= 0; index--) {
    const count = readers[index].length;
    if (boxes[index].pin || held.has(index) || !count || sources[index].length > count + 1)
      continue;
    let row = readers[index].reduce((top, reader) => Math.min(top, rows[reader]), Infinity) - 1;
    while (row > rows[index] && filled[row] >= WIDEST_ROW) row -= 1;
    filled[rows[index]] -= 1;
    filled[row] += 1;
    rows[index] = row;
  }
  boxes.forEach((box, index) => box.pin === "bottom" && (rows[index] = filled.length));
  const used = [...new Set([...rows, ...labelled.flat().map((source) => rows[source] + 1)])].sort(
    (a, b) => a - b,
  );
  const compact = new Map(used.map((row, index) => [row, index]));
  return rows.map((row) => compact.get(row) ?? 0);
}

/** A wire's end, as a place in its row. */
export function placeOf(vertex: Vertex, offset: number): number {
  return vertex.place + (offset && vertex.box ? offset / (vertex.box.width + 1) : 0);
}

function sortRow(row: Vertex[], downwards: boolean, swapsTies: boolean): void {
  const keys = new Map<Vertex, number>();
  for (const vertex of row) {
    const places = downwards
      ? vertex.above.map((link) => placeOf(link.from, link.fromOffset))
      : vertex.below.map((link) => placeOf(link.to, link.toOffset));
    if (places.length) keys.set(vertex, places.reduce((a, b) => a + b) / places.length);
  }
  // Vertices with nothing on that side keep their places.
  const tie = swapsTies ? -1 : 1;
  const sorted = [...keys].sort((a, b) => b[1] - a[1] || tie * (b[0].place - a[0].place));
  const turn = (vertex: Vertex) => vertex.box?.abreast ?? 0;
  const inTurn = row.filter(turn).sort((a, b) => turn(b) - turn(a));
  row.forEach((vertex, place) => {
    const next = (keys.has(vertex) && sorted.pop()?.[0]) || vertex;
    row[place] = (turn(next) && inTurn.pop()) || next;
    row[place].place = place;
  });
}

function countCrossings(row: Vertex[]): number {
  const ends = row
    .flatMap((vertex) => vertex.below)
    .map((link) => [placeOf(link.from, link.fromOffset), placeOf(link.to, link.toOffset)])
    .sort((a, b) => a[0] - b[0] || a[1] - b[1])
    .map(([, end]) => end);
  // Each swap of an insertion sort undoes one crossing.
  let crossings = 0;
  ends.forEach((end, index) => {
    for (; index > 0 && ends[index - 1] > end; index--, crossings++) ends[index] = ends[index - 1];
    ends[index] = end;
  });
  return crossings;
}

/** Sweeps down and up, sorting each row by its neighbours, and keeps the best order seen. */
export function orderRows(rows: Vertex[][]): void {
  let best = rows;
  let fewest = Infinity;
  for (let sweep = 0; sweep < SWEEPS && fewest > 0; sweep++) {
    const downwards = sweep % 2 === 0;
    // Where sorting has stalled, this gives it another order to go on from.
    const swapsTies = sweep > 3 && sweep % 3 === 2;
    for (const row of downwards ? rows : [...rows].reverse()) sortRow(row, downwards, swapsTies);
    const crossings = rows.reduce((sum, row) => sum + countCrossings(row), 0);
    if (crossings < fewest) [best, fewest] = [rows.map((row) => [...row]), crossings];
  }
  best.forEach((row, index) => {
    rows[index] = row;
    row.forEach((vertex, place) => (vertex.place = place));
  });
}
