/** Routes as SVG paths. */
import type { Point } from "./types";

const CORNER = 12;

function stepTo(point: Point, last: Point): string {
  const { x, y, turn } = point;
  const [dx, dy] = [x - last.x, y - last.y];
  if (!dx) return `V${y}`;
  if (!dy) return `H${x}`;
  const radius = Math.min(CORNER, Math.abs(dx), Math.abs(dy));
  const [rx, ry] = [Math.sign(dx) * radius, Math.sign(dy) * radius];
  if (turn === "down-across") return `V${y - ry}q0 ${ry} ${rx} ${ry}H${x}`;
  if (turn === "across-down") return `H${x - rx}q${rx} 0 ${rx} ${ry}V${y}`;
  const [midX, midY] = [last.x + dx / 2, last.y + dy / 2];
  if (turn === "across") return `C${midX} ${last.y} ${midX} ${y} ${x} ${y}`;
  return `C${last.x} ${midY} ${x} ${midY} ${x} ${y}`;
}

/** The route, with an arrowhead at its end. */
export function pathOf(points: Point[]): string {
  const steps = points.slice(1).map((point, at) => stepTo(point, points[at]));
  const end = points[points.length - 1];
  const before = points.findLast(({ x, y }) => x !== end.x || y !== end.y) ?? end;
  const isLevel = before.y === end.y || end.turn === "down-across" || end.turn === "across";
  const back = -5 * Math.sign(isLevel ? end.x - before.x : end.y - before.y);
  const barb = (side: number) => (isLevel ? `${back} ${side}` : `${side} ${back}`);
  return `M${points[0].x} ${points[0].y}${steps.join("")}m${barb(-3)}L${end.x} ${end.y}l${barb(3)}`;
}
