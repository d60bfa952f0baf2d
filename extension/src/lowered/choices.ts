/** The choices that a fit tried, by error and file size. A click lowers again with one. */
import { addStyle, type Child, fill, h, svg } from "../base/dom";
import { formatBytes, plural } from "../base/format";
import css from "./choices.css";
import type { Context } from "./context";
import { type Choices, errorOf, type Tried } from "./data";
import { formatError } from "./measures";

const [LEFT, RIGHT, TOP, BOTTOM] = [56, 24, 10, 24];
/** Keeps points off the axes, and is the step to the rows of 0 and infinity. */
const INSET = 14;
/** A point this near to the pointer is meant. */
const REACH = 24;
/** Files that differ by less than this share, or these bytes, leave little to choose. */
const [TELLING_SHARE, TELLING_BYTES] = [0.02, 10_000];

interface Axis {
  at(amount: number): number;
  ticks: [amount: number, label: string][];
}

/** Logarithmic, with a row of its own for errors of 0, and one for infinite errors. */
function errorAxis(errors: number[], floor: number): Axis {
  const logs = errors.map(Math.log10).filter(Number.isFinite);
  const [low, high] = logs.length ? [Math.min(...logs) - 0.1, Math.max(...logs) + 0.1] : [-1, 0];
  const [hasZero, hasInfinity] = [errors.some((error) => error <= 0), errors.includes(Infinity)];
  const [bottom, top] = [floor - (hasZero ? 2 * INSET : 0), TOP + (hasInfinity ? INSET : 0)];
  const at = (error: number) => {
    if (error <= 0) return floor - INSET / 2;
    if (error === Infinity) return TOP;
    return bottom - ((Math.log10(error) - low) / (high - low)) * (bottom - top);
  };
  const ticks: Axis["ticks"] = [];
  const factors = high - low > 2.5 ? [1] : high - low > 1.2 ? [1, 2, 5] : [1, 1.5, 2, 3, 4, 5, 7];
  for (let power = Math.floor(low); power <= high; power += Math.ceil((high - low) / 6)) {
    for (const error of factors.map((factor) => Number(`${factor}e${power}`))) {
      const label = error < 1e-2 || error >= 1e4 ? error.toExponential() : String(error);
      if (at(error) >= top && at(error) <= bottom) ticks.push([error, label]);
    }
  }
  if (hasZero) ticks.push([0, errors.some((error) => error < 0) ? "≤ 0" : "0"]);
  if (hasInfinity) ticks.push([Infinity, "∞"]);
  return { at, ticks };
}

function sizeAxis(sizes: number[], right: number): Axis {
  const least = Math.min(...sizes);
  const span = Math.max(Math.max(...sizes) - least, least / 20);
  const room = right - LEFT - 2 * INSET;
  const rough = span / Math.max(room / 110, 1);
  const unit = 10 ** Math.floor(Math.log10(rough));
  const step = unit * ([1, 2, 5].find((factor) => factor * unit >= rough) ?? 10);
  const ticks: Axis["ticks"] = [];
  for (let size = Math.ceil(least / step) * step; size <= least + span; size += step)
    ticks.push([size, formatBytes(size)]);
  return { at: (size) => LEFT + INSET + ((size - least) / span) * room, ticks };
}

/** Those that no smaller file beats, from small to large. */
function frontOf(tried: Tried[]): Tried[] {
  const measured = tried.filter(({ isBound }) => !isBound);
  measured.sort((a, b) => a.bytes - b.bytes || errorOf(a.error) - errorOf(b.error));
  const front: Tried[] = [];
  for (const choice of measured) {
    if (!front.length || errorOf(choice.error) < errorOf(front[front.length - 1].error))
      front.push(choice);
  }
  return front;
}

function describe(choice: Tried, { metric }: Choices): string {
  const error = `${choice.isBound ? "at least " : ""}${formatError(errorOf(choice.error))}`;
  const kept = `${plural(choice.kept, "handle")} in fp32`;
  return `${formatBytes(choice.bytes)}, ${metric ?? "error"} ${error}, ${kept}`;
}

export class ChoicesPlot {
  private title = h("b.jv-clip");
  private readout = h("span.jv-clip");
  private canvas = svg("svg", { role: "group" });
  private area = h("div.jv-choices-area", this.canvas);
  private legend = h(
    "span.jv-legend",
    h("span.jv-key-dot.jv-good", "within tolerance"),
    h("span.jv-key-dot", "over"),
    h(
      "span.jv-key-dot.jv-bound",
      { title: "Given up at the first sample that failed" },
      "at least",
    ),
  );
  private plot = h(
    "section.jv-choices",
    { "aria-label": "Error against file size" },
    h("div.jv-column-head", this.title, this.legend),
    this.area,
    h("div.jv-choices-foot", this.readout),
  );
  private tabs = [this.tab("Choices", true), this.tab("Kernels", false)];
  private switcher = h("div.jv-segments.jv-choices-switch", this.tabs);
  /** These go in one box with what the plot takes the place of. */
  readonly elements = [this.switcher, this.plot];
  private isWanted: boolean | null = null;
  private places: [x: number, y: number][] = [];
  private points: SVGElement[] = [];
  private resizes = new ResizeObserver(() => this.context.lowering && this.draw());

  constructor(private context: Context) {
    addStyle(css);
    this.resizes.observe(this.area);
    this.area.onpointermove = (event) => this.hover(this.nearest(event));
    this.area.onpointerleave = () => this.hover(-1);
    this.area.onclick = (event) => this.choose(this.nearest(event));
  }

  draw(): void {
    const { choices } = this.context.verdict;
    const sizes = choices?.tried.map(({ bytes }) => bytes) ?? [];
    const [least, most] = [Math.min(...sizes), Math.max(...sizes)];
    const isTelling = most - least > Math.max(TELLING_SHARE * least, TELLING_BYTES);
    const isOpen = this.isWanted ?? (isTelling || !!choices?.metric);
    this.switcher.hidden = sizes.length < 2;
    this.plot.hidden = this.switcher.hidden || !isOpen;
    this.tabs.forEach((tab, index) => (tab.ariaPressed = String(isOpen === !index)));
    if (choices && !this.plot.hidden) this.drawChoices(choices);
  }

  dispose(): void {
    this.resizes.disconnect();
  }

  private tab(label: string, isWanted: boolean): HTMLButtonElement {
    const onclick = () => {
      this.isWanted = isWanted;
      this.draw();
    };
    return h("button", { onclick }, label);
  }

  private drawChoices(choices: Choices): void {
    const { tried, metric } = choices;
    const tolerance = errorOf(choices.tolerance);
    const [right, floor] = [this.area.clientWidth - RIGHT, this.area.clientHeight - BOTTOM];
    const errors = tried.map(({ error }) => errorOf(error));
    const x = sizeAxis(
      tried.map(({ bytes }) => bytes),
      right,
    );
    const y = errorAxis([...errors, tolerance], floor);
    const focused = this.points.findIndex((point) => point === document.activeElement);
    this.places = tried.map(({ bytes }, index) => [x.at(bytes), y.at(errors[index])]);
    this.points = tried.map((_, index) => this.point(choices, index));
    const rule = (error: number) => `M${LEFT} ${Math.round(y.at(error)) + 0.5}H${right}`;
    const steps = frontOf(tried).map(({ bytes, error }, index) =>
      index ? `H${x.at(bytes)}V${y.at(errorOf(error))}` : `M${x.at(bytes)} ${y.at(errorOf(error))}`,
    );
    fill(this.title, `${metric ?? "Error"} against file size`);
    fill(
      this.canvas,
      y.ticks.map(([error, label]) => [
        svg("path.jv-plot-grid", { d: rule(error) }),
        svg("text", { x: LEFT - 5, y: y.at(error) + 3.5, "text-anchor": "end" }, label),
      ]),
      x.ticks.map(([size, label]) => [
        svg("path.jv-plot-grid", { d: `M${Math.round(x.at(size)) + 0.5} ${TOP}V${floor + 4}` }),
        svg("text", { x: x.at(size), y: floor + 15, "text-anchor": "middle" }, label),
      ]),
      svg("path.jv-choices-limit", { d: rule(tolerance) }),
      svg("text", { x: LEFT + 4, y: y.at(tolerance) - 4 }, `tolerance ${formatError(tolerance)}`),
      svg("path.jv-choices-front", { d: steps.join("") }),
      this.points,
      tried.map((choice, index) => this.marks(choice, index)),
    );
    this.points[focused]?.focus();
    this.hover(focused);
  }

  private point(choices: Choices, index: number): SVGElement {
    const [choice, [cx, cy]] = [choices.tried[index], this.places[index]];
    const isWithin = errorOf(choice.error) <= errorOf(choices.tolerance);
    return svg(
      "circle.jv-choice",
      { cx, cy, r: 4, class: isWithin ? "jv-good" : choice.isBound ? "jv-bound" : "" },
      { role: "button", tabindex: 0, "aria-label": describe(choice, choices) },
      { "aria-pressed": String(choice.isShown) },
      {
        onfocus: () => this.hover(index),
        onkeydown: (event: KeyboardEvent) => {
          if (event.key !== "Enter" && event.key !== " ") return;
          event.preventDefault();
          event.stopPropagation();
          this.choose(index);
        },
      },
    );
  }

  private marks({ isShown, isFit }: Tried, index: number): Child {
    const [cx, cy] = this.places[index];
    return [
      isShown && svg("circle.jv-choice-ring", { cx, cy, r: 7.5 }),
      isFit && svg("text.jv-choice-name", { x: cx + 11, y: cy + 3.5 }, "fit"),
    ];
  }

  private nearest({ clientX, clientY }: MouseEvent): number {
    const { left, top } = this.area.getBoundingClientRect();
    const gaps = this.places.map(([x, y]) => Math.hypot(clientX - left - x, clientY - top - y));
    const least = Math.min(...gaps);
    return least <= REACH ? gaps.indexOf(least) : -1;
  }

  private get canChoose(): boolean {
    return this.context.canRun && !this.context.activity;
  }

  private hover(index: number): void {
    const { choices } = this.context.verdict;
    if (!choices) return;
    this.points.forEach((point, at) => point.classList.toggle("jv-pointed", at === index));
    const choice = choices.tried[index] ?? choices.tried.find(({ isShown }) => isShown);
    const canChoose = this.canChoose && index >= 0 && !choice?.isShown;
    this.area.style.cursor = canChoose ? "pointer" : "";
    const hint = canChoose ? "Click to use it." : index < 0 && "Click a point to use that choice.";
    fill(
      this.readout,
      choice && `${choice.isShown ? "On screen: " : ""}${describe(choice, choices)}. `,
      this.canChoose && h("span.jv-muted", hint),
    );
  }

  private choose(trial: number): void {
    const choice = this.context.verdict.choices?.tried[trial];
    if (choice && !choice.isShown && this.canChoose)
      this.context.ask("choose", { trial }, "Lowering again");
  }
}
