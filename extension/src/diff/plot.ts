/** The error of each pair along the run, on a logarithmic scale. A click selects a pair. */
import { type Child, fill, h, svg } from "../base/dom";
import { formatNumber } from "../base/format";
import type { RelativeError } from "../graph/error-paint";
import type { Comparison } from "./comparison";

const HEIGHT = 88;
const [LEFT, RIGHT, TOP, FLOOR] = [46, 14, 7, 80];
/** The room of the rows for errors of 0 and of infinity, which a logarithm cannot place. */
const ROW = 13;
const MOST_DECADES = 17;
const MOST_TICKS = 4;
/** A pointer this near to a dot means that dot. */
const REACH = 6;
const LABEL_WIDTH = 110;
/** In the order in which they are drawn. */
const DOTS = ["jv-of-weights", "jv-of-weights jv-beyond", "", "jv-beyond"];

interface Axis {
  y(error: RelativeError): number;
  ticks: [error: RelativeError, label: string][];
}

function axisOf({ data: { errors, rtol } }: Comparison): Axis {
  const logs = [...errors, rtol].flatMap((error) => (error ? Math.log10(error) : []));
  const top = Math.ceil(logs.reduce((a, b) => Math.max(a, b), -MOST_DECADES) + 0.01);
  const least = Math.floor(logs.reduce((a, b) => Math.min(a, b), top) - 0.01);
  const bottom = Math.max(least, top - MOST_DECADES);
  const hasInfinite = errors.includes(null);
  const [high, low] = [TOP + (hasInfinite ? ROW : 0), FLOOR - ROW];
  const y = (error: RelativeError) => {
    if (!error) return error === null ? TOP : FLOOR;
    return low - Math.max((Math.log10(error) - bottom) / (top - bottom), 0) * (low - high);
  };
  const ticks: Axis["ticks"] = [[0, "0"]];
  if (hasInfinite) ticks.push([null, "∞"]);
  for (let power = top; power >= bottom; power -= Math.ceil((top - bottom) / MOST_TICKS)) {
    ticks.push([10 ** power, [0, 1].includes(power) ? String(10 ** power) : `1e${power}`]);
  }
  return { y, ticks };
}

export class ErrorPlot {
  private readout = h("span.jv-clip.jv-hovered");
  private canvas = svg("svg", { role: "img", "aria-label": "Error along the run", height: HEIGHT });
  private marks = { chosen: svg("circle.jv-chosen-dot"), hovered: svg("circle.jv-hovered-dot") };
  readonly element: HTMLElement;
  private comparison: Comparison | null = null;
  private axis: Axis | null = null;
  private pitch = 0;
  private chosen = -1;
  private hasWeights = false;
  private resizes = new ResizeObserver(() => this.draw());

  constructor(
    controls: Child,
    private describe: (pair: number) => string,
    private isWeight: (pair: number) => boolean,
    onPick: (pair: number) => void,
  ) {
    const head = h("div.jv-errors-head", h("b", "Error along the run"), this.readout, controls);
    this.element = h("section.jv-errors", head, this.canvas);
    this.resizes.observe(this.element);
    this.canvas.onpointermove = (event) => this.hover(this.under(event));
    this.canvas.onpointerleave = () => this.hover(-1);
    this.canvas.onclick = (event) => onPick(this.under(event));
  }

  update(comparison: Comparison | null): void {
    this.comparison = comparison;
    this.axis = comparison && axisOf(comparison);
    this.draw();
  }

  choose(pair: number): void {
    this.chosen = pair;
    this.place(this.marks.chosen, pair);
  }

  dispose(): void {
    this.resizes.disconnect();
  }

  private x(pair: number): number {
    return LEFT + (pair + 0.5) * this.pitch;
  }

  private draw(): void {
    const { comparison, axis } = this;
    const width = this.element.clientWidth - LEFT - RIGHT;
    if (!comparison || !axis || width <= 0) return;
    const { rtol, errors, differs } = comparison.data;
    this.pitch = width / comparison.size;
    // One dot for each pixel, however many pairs share it.
    const dots = DOTS.map(() => new Set<string>());
    errors.forEach((error, pair) => {
      const kind = differs[pair] + (this.isWeight(pair) ? 0 : 2);
      dots[kind].add(`M${Math.round(this.x(pair))} ${Math.round(axis.y(error))}h0`);
    });
    const size = { "stroke-width": this.pitch > 12 ? 7 : this.pitch > 3 ? 5 : 3 };
    const across = (error: RelativeError) => `M${LEFT} ${Math.round(axis.y(error)) + 0.5}h${width}`;
    const labelY = Math.max(axis.y(rtol) - 4, 10);
    const parting = this.x(comparison.data.divergence?.pair ?? Infinity);
    const isCrossed = parting < LEFT + LABEL_WIDTH;
    fill(
      this.canvas,
      axis.ticks.map(([error, label]) => [
        svg("path.jv-gridline", { d: across(error) }),
        svg("text", { x: LEFT - 6, y: axis.y(error) + 3.5, "text-anchor": "end" }, label),
      ]),
      svg("path.jv-tolerance-line", { d: across(rtol) }),
      DOTS.map((name, kind) =>
        svg("path.jv-dots", size, { class: name, d: [...dots[kind]].join("") }),
      ),
      svg(
        "text",
        { x: Math.max(isCrossed ? parting + 6 : 0, LEFT + 4), y: labelY },
        `tolerance ${formatNumber(rtol)}`,
      ),
      this.divergenceMark(comparison),
      Object.values(this.marks),
    );
    this.choose(this.chosen);
    this.hasWeights = dots[0].size + dots[1].size > 0;
    this.hover(-1);
  }

  /** Its label goes where dots seldom are: before it and high, or after it and low. */
  private divergenceMark({ data: { divergence } }: Comparison): Child {
    if (!divergence) return null;
    const x = this.x(divergence.pair);
    const place =
      x > LEFT + 2 * LABEL_WIDTH
        ? { x: x - 9, y: TOP + 8, "text-anchor": "end" }
        : { x: x + 9, y: FLOOR - 5 };
    return svg(
      "g.jv-parting",
      svg("path", { d: `M${x} 0V${FLOOR + 4}` }),
      svg("text", place, "first divergence"),
    );
  }

  private place(mark: SVGElement, pair: number): void {
    const error = this.comparison?.data.errors[pair];
    mark.setAttribute("r", error === undefined ? "0" : "5.5");
    if (error === undefined || !this.axis) return;
    mark.setAttribute("cx", String(this.x(pair)));
    mark.setAttribute("cy", String(this.axis.y(error)));
  }

  /** The pair whose dot is nearest, among those in the pointer's column. */
  private under({ clientX, clientY }: MouseEvent): number {
    const { comparison, axis } = this;
    if (!comparison || !axis) return -1;
    const { left, top } = this.canvas.getBoundingClientRect();
    const [x, y] = [clientX - left, clientY - top];
    const at = (pixel: number) =>
      Math.min(Math.max(Math.floor((pixel - LEFT) / this.pitch), 0), comparison.size - 1);
    const away = (pair: number) =>
      Math.hypot(this.x(pair) - x, axis.y(comparison.data.errors[pair]) - y);
    let nearest = at(x);
    for (let pair = at(x - REACH); pair <= at(x + REACH); pair++) {
      if (away(pair) < away(nearest)) nearest = pair;
    }
    return nearest;
  }

  private hover(pair: number): void {
    this.place(this.marks.hovered, pair);
    const key = `Relative, for each pair of values.${this.hasWeights ? " Small dots are weights." : ""}`;
    fill(this.readout, pair >= 0 ? this.describe(pair) : h("span.jv-muted", key));
  }
}
