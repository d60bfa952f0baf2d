/** Errors or times along the running order. A click selects a kernel, and a drag a stretch. */
import { type Child, fill, h, svg } from "../base/dom";
import { formatTime } from "../base/format";
import type { Context } from "./context";
import { Focus, type Kernel } from "./lowering";
import {
  formatError,
  isTimed as showsTimes,
  precisionColour,
  precisionCounts,
  TOLERANCE,
} from "./measures";
import { sectionsOf, stepsOf } from "./sections";
import { precisionLabel } from "./table";

const HEIGHT = 84;
const [LEFT, RIGHT, TOP, FLOOR] = [56, 10, 6, 62];
const MOST_DECADES = 8;
const WIDEST_BAR = 18;
const DRAG_THRESHOLD = 4;
/** A click this near to a taller bar means that bar. */
const SNAP_PIXELS = 3;
const LABEL_CHARACTER_WIDTH = 5.8;

interface Axis {
  /** Of a kernel's bar. */
  amount(kernel: Kernel): number;
  y(amount: number): number;
  ticks: [amount: number, label: string][];
}

/** Logarithmic, with a step above the largest finite error for the infinite ones. */
function errorAxis(kernels: Kernel[]): Axis {
  const errors = kernels.flatMap(({ accuracy }) =>
    accuracy ? [accuracy.own, accuracy.error] : [],
  );
  const logs = errors
    .map(Math.log10)
    .filter(Number.isFinite)
    .sort((a, b) => a - b);
  const top = Math.ceil(logs.at(-1) ?? 0);
  // The few kernels that are all but exact would squash the rest against the top.
  const least = Math.floor((logs[Math.floor(logs.length / 10)] ?? 0) - 0.3);
  const bottom = Math.min(Math.max(least, top - MOST_DECADES), top - 1);
  const ceiling = errors.includes(Infinity) ? TOP + 13 : TOP;
  const y = (error: number) =>
    error === Infinity
      ? TOP
      : FLOOR - Math.max((Math.log10(error) - bottom) / (top - bottom), 0) * (FLOOR - ceiling);
  const ticks: Axis["ticks"] = ceiling > TOP ? [[Infinity, "∞"]] : [];
  for (let power = top; power >= bottom; power -= Math.ceil((top - bottom) / 3)) {
    ticks.push([10 ** power, power ? `1e${power}` : "1"]);
  }
  return { amount: ({ accuracy }) => accuracy?.own ?? 0, y, ticks };
}

function timeAxis(kernels: Kernel[]): Axis {
  const longest =
    kernels.reduce((most, { time = 0, eagerTime = 0 }) => Math.max(most, time, eagerTime), 0) || 1;
  return {
    amount: ({ time }) => time ?? 0,
    y: (time) => FLOOR - (time / longest) * (FLOOR - TOP),
    ticks: [longest, longest / 2].map((time) => [time, formatTime(time)]),
  };
}

export class Plot {
  private title = h("b");
  private legend = h("span.jv-legend");
  private readout = h("span.jv-muted.jv-clip");
  private canvas = svg("svg", { role: "img" });
  private cursor = svg("rect.jv-plot-cursor", { y: TOP - 2, height: FLOOR - TOP + 2 });
  readonly element = h(
    "section.jv-plot",
    { "aria-label": "Running order" },
    h("div.jv-column-head", this.title, this.legend, this.readout),
    this.canvas,
  );
  private axis: Axis | null = null;
  private pitch = 0;
  private pressedAt: number | null = null;
  private resizes = new ResizeObserver(() => this.axis && this.draw());

  constructor(private context: Context) {
    const { canvas } = this;
    this.resizes.observe(this.element);
    const across = ({ clientX }: PointerEvent) => clientX - canvas.getBoundingClientRect().left;
    canvas.onpointerdown = (event) => {
      if (event.button) return;
      this.pressedAt = across(event);
      canvas.setPointerCapture(event.pointerId);
    };
    canvas.onpointermove = (event) => this.hover(this.under(across(event)));
    canvas.onpointerleave = () => this.hover([]);
    canvas.onpointercancel = () => (this.pressedAt = null);
    canvas.onpointerup = (event) => {
      if (this.pressedAt !== null) context.pick(Focus.onKernels(this.under(across(event))));
      this.pressedAt = null;
    };
  }

  draw(): void {
    const { lowering, scale, focus, next } = this.context;
    const { kernels, hasErrors, totalTime } = lowering;
    const isTimed = totalTime !== undefined && (showsTimes(scale.measure) || !hasErrors);
    const axis = (this.axis = (isTimed ? timeAxis : errorAxis)(kernels));
    const width = Math.max(this.element.clientWidth - LEFT - RIGHT, 1);
    this.pitch = width / kernels.length;
    this.element.hidden = kernels.length < 2;
    // With nothing measured, only the axis shows.
    const top = isTimed || hasErrors ? 0 : FLOOR - 8;
    this.canvas.setAttribute("height", String(HEIGHT - top));
    this.canvas.setAttribute("viewBox", `0 ${top} ${width + LEFT + RIGHT} ${HEIGHT - top}`);
    const title = isTimed ? "Time" : hasErrors ? "Error" : "Kernels";
    fill(this.title, `${title} in running order`);
    this.canvas.ariaLabel = this.title.textContent;
    const precisions = precisionCounts(kernels);
    const hasEager = isTimed && lowering.totalEagerTime !== undefined;
    fill(
      this.legend,
      hasErrors && !isTimed && [h("span.jv-key-bar", "own"), h("span.jv-key-line", "built up")],
      hasEager && [h("span.jv-key-bar", "compiled"), h("span.jv-key-bar.jv-key-eager", "eager")],
      precisions.length > 1 &&
        precisions.map(([name, count]) => precisionLabel(name, `${count} ${name}`)),
    );
    const infinite = (kernel: Kernel) => axis.amount(kernel) === Infinity;
    const slight = (kernel: Kernel) => !isTimed && axis.amount(kernel) <= TOLERANCE;
    const bars = (some: Kernel[]) => this.bars(some, (kernel) => axis.y(axis.amount(kernel)));
    const band = (precision: string) =>
      svg("path", {
        style: `fill: ${precisionColour(precision)}`,
        d: this.spans(
          kernels.filter((kernel) => kernel.precision === precision),
          FLOOR + 1,
          3,
        ),
      });
    fill(
      this.canvas,
      this.sections(),
      svg("path.jv-plot-chosen", { d: this.spans(focus.kernels, TOP - 2, FLOOR - TOP + 2, 3) }),
      (isTimed || hasErrors) &&
        axis.ticks.map(([amount, label]) => [
          svg("path.jv-plot-grid", { d: `M${LEFT} ${Math.round(axis.y(amount)) + 0.5}h${width}` }),
          svg("text", { x: LEFT - 5, y: axis.y(amount) + 3.5, "text-anchor": "end" }, label),
        ]),
      svg("path.jv-plot-bars.jv-faint", { d: bars(kernels.filter(slight)) }),
      svg("path.jv-plot-bars", { d: bars(kernels.filter((k) => !slight(k) && !infinite(k))) }),
      hasEager &&
        svg("path.jv-plot-eager", {
          d: this.bars(kernels, ({ eagerTime }) => axis.y(eagerTime ?? 0)),
        }),
      svg("path.jv-plot-alarms", { d: bars(kernels.filter(infinite)) }),
      !isTimed && svg("path.jv-plot-line", { d: this.line(axis) }),
      svg("path.jv-plot-grid", { d: `M${LEFT} ${FLOOR + 0.5}h${width}` }),
      (precisions.length > 1 || top > 0) && precisions.map(([precision]) => band(precision)),
      next && svg("path.jv-plot-next", { d: `M${this.x(next)} ${FLOOR + 4}V5l-4 -5h8l-4 5` }),
      this.cursor,
    );
  }

  dispose(): void {
    this.resizes.disconnect();
  }

  private x({ position }: Kernel): number {
    return LEFT + position * this.pitch;
  }

  private bars(kernels: Kernel[], topOf: (kernel: Kernel) => number): string {
    const width = Math.min(Math.max(this.pitch * 0.75, 1), WIDEST_BAR);
    const bar = (kernel: Kernel) =>
      `M${this.x(kernel) + (this.pitch - width) / 2} ${FLOOR}V${topOf(kernel)}h${width}V${FLOOR}Z`;
    return kernels.map(bar).join("");
  }

  private spans(kernels: Kernel[], top: number, height: number, narrowest = 1): string {
    const width = Math.max(this.pitch, narrowest);
    const span = (kernel: Kernel) =>
      `M${this.x(kernel) + (this.pitch - width) / 2} ${top}h${width}v${height}h${-width}Z`;
    return kernels.map(span).join("");
  }

  /** Exact values, such as masks and indices, would only make the line jump. */
  private line(axis: Axis): string {
    const points = this.context.lowering.kernels.flatMap((kernel) => {
      const error = kernel.accuracy?.error;
      return error ? `${this.x(kernel) + this.pitch / 2} ${axis.y(error)}` : [];
    });
    return points.length ? `M${points.join("L")}` : "";
  }

  private sections(): Child {
    const { kernels } = this.context.lowering;
    return sectionsOf(kernels).map(({ name, start, end }, index) => {
      const [x, width] = [this.x(kernels[start]), (end - start) * this.pitch];
      const steps = stepsOf(name);
      const label = steps
        .map((_, dropped) => steps.slice(dropped).join("."))
        .find((text) => text.length * LABEL_CHARACTER_WIDTH < width - 2);
      return [
        index % 2 === 1 && svg("rect.jv-plot-section", { x, width, y: 0, height: HEIGHT - 4 }),
        label && svg("text", { x: x + width / 2, y: FLOOR + 15, "text-anchor": "middle" }, label),
      ];
    });
  }

  /** The kernels that the pointer is on, or has been dragged over. */
  private under(x: number): Kernel[] {
    const { axis, pressedAt } = this;
    const { kernels } = this.context.lowering;
    const at = (pixel: number) =>
      Math.min(Math.max(Math.floor((pixel - LEFT) / this.pitch), 0), kernels.length - 1);
    if (pressedAt !== null && Math.abs(x - pressedAt) >= DRAG_THRESHOLD) {
      return kernels.slice(at(Math.min(x, pressedAt)), at(Math.max(x, pressedAt)) + 1);
    }
    const reach = this.pitch < 2 * SNAP_PIXELS ? SNAP_PIXELS : 0;
    const near = kernels.slice(at(x - reach), at(x + reach) + 1);
    if (!axis || !near.length) return [];
    return [near.reduce((a, b) => (axis.amount(b) > axis.amount(a) ? b : a), kernels[at(x)])];
  }

  private hover(kernels: Kernel[]): void {
    const [first] = kernels;
    this.cursor.setAttribute("x", String(first ? this.x(first) : 0));
    this.cursor.setAttribute("width", String(first ? Math.max(kernels.length * this.pitch, 1) : 0));
    const { accuracy, time, name, scope } = first ?? {};
    const facts = [
      name,
      accuracy && `own ${formatError(accuracy.own)}, built up ${formatError(accuracy.error)}`,
      time !== undefined && formatTime(time),
      scope,
    ];
    const text =
      kernels.length > 1 ? `${kernels.length} kernels` : facts.filter(Boolean).join(" · ");
    fill(this.readout, text);
  }
}
