/** Live bytes along the run, stacked by role. It is a slider that chooses a moment. */
import { fill, h, svg } from "../base/dom";
import { formatBytes, formatInteger } from "../base/format";
import type { Device, Timeline } from "./data";

/** A longer run is drawn by the fullest node of each of this many stretches. */
const MOST_STEPS = 500;
const HEIGHT = 1000;
/** The room above the highest point, for the peak's label. */
const HEADROOM = 1.18;
/** A narrower share of the plot has no room for a word. */
const NARROWEST_LABEL = 0.08;

const percent = (share: number) => `${100 * share}%`;

/** Round amounts up to `top`, a few of them. */
function ticksTo(top: number): number[] {
  const power = 10 ** Math.floor(Math.log10(top / 4));
  const step = power * ([1, 2, 5].find((factor) => factor * power >= top / 4) ?? 10);
  return Array.from({ length: Math.floor(top / step) + 1 }, (_, index) => index * step);
}

export class Plot {
  private cursor = h("div.jv-memory-cursor");
  private hover = h("div.jv-memory-hover", { hidden: true });
  private area = h("div.jv-memory-area", {
    role: "slider",
    tabindex: 0,
    "aria-label": "Moment",
    "aria-valuemin": 0,
  });
  readonly element = h("div.jv-memory-plot", this.area);

  private timeline?: Timeline;
  private peakNode = 0;
  private moment = 0;
  private steps = 0;

  constructor(private onPick: (node: number) => void) {
    const { area, hover } = this;
    area.onpointerdown = (event) => {
      area.setPointerCapture(event.pointerId);
      onPick(this.nodeAt(event));
    };
    area.onpointermove = (event) => {
      const node = this.nodeAt(event);
      if (area.hasPointerCapture(event.pointerId) && node !== this.moment) onPick(node);
      hover.hidden = false;
      this.place(hover, node);
      fill(hover, h("span", formatBytes(this.timeline?.total[node] ?? 0)));
    };
    area.onpointerleave = () => (hover.hidden = true);
    area.onkeydown = (event) => this.onKey(event);
  }

  draw(timeline: Timeline, device: Device): void {
    const { nodes, backward } = timeline.data;
    this.timeline = timeline;
    this.peakNode = device.peakNode;
    this.steps = Math.min(nodes, MOST_STEPS);
    const shown = Array.from({ length: this.steps }, (_, step) => this.nodeOf(step));
    const highest = Math.max(4, ...shown.map((node) => timeline.total[node]));
    const top = highest * HEADROOM;
    const stacked = shown.map(() => 0);
    const areas = timeline.byRole.map((live, role) => {
      if (!shown.some((node) => live[node])) return null;
      const outline = shown.map((node, step) => {
        stacked[step] += live[node];
        return `V${(HEIGHT * (1 - stacked[step] / top)).toFixed(1)}H${step + 1}`;
      });
      return svg(`path.jv-role-${role}`, { d: `M0 ${HEIGHT}${outline.join("")}V${HEIGHT}Z` });
    });
    const passes = backward.map(([start, end]) =>
      h(
        "div.jv-memory-pass",
        { style: `left: ${percent(start / nodes)}; width: ${percent((end - start) / nodes)}` },
        (end - start) / nodes >= NARROWEST_LABEL && h("span", "backward"),
      ),
    );
    const ticks = ticksTo(highest).map((bytes) =>
      h(
        "div.jv-memory-tick",
        { style: `bottom: ${percent(bytes / top)}` },
        h("span", formatBytes(bytes)),
      ),
    );
    const peak = h(
      "div.jv-memory-peak",
      { style: `bottom: ${percent(timeline.total[device.peakNode] / top)}` },
      h(
        "span",
        h("strong", `Peak ${formatBytes(device.peak)}`),
        device.resident > 0 && ` + ${formatBytes(device.resident)} resident`,
      ),
    );
    this.place(peak, device.peakNode);
    const box = { viewBox: `0 0 ${this.steps} ${HEIGHT}`, preserveAspectRatio: "none" };
    const drawing = svg("svg", box, areas.reverse());
    fill(this.area, passes, ticks, drawing, this.cursor, device.peak > 0 && peak, this.hover);
    this.area.ariaValueMax = String(nodes - 1);
  }

  show(node: number): void {
    this.moment = node;
    this.place(this.cursor, node);
    this.area.ariaValueNow = String(node);
    const bytes = formatBytes(this.timeline?.total[node] ?? 0);
    this.area.ariaValueText = `${bytes} at node ${formatInteger(node)}`;
  }

  private place(mark: HTMLElement, node: number): void {
    const share = (node + 0.5) / (this.timeline?.data.nodes ?? 1);
    mark.style.left = percent(share);
    mark.classList.toggle("jv-leftwards", share > 0.6);
  }

  private nodeOf(step: number): number {
    const { timeline, steps } = this;
    if (!timeline) return 0;
    const bound = (at: number) => Math.floor((at * timeline.data.nodes) / steps);
    return timeline.fullest(bound(step), bound(step + 1));
  }

  private nodeAt(event: PointerEvent): number {
    const { left, width } = this.area.getBoundingClientRect();
    const step = Math.floor(((event.clientX - left) / width) * this.steps);
    return this.nodeOf(Math.max(0, Math.min(this.steps - 1, step)));
  }

  private onKey(event: KeyboardEvent): void {
    if (!this.timeline) return;
    const far = event.shiftKey ? 20 : 1;
    const moves: Record<string, number> = {
      ArrowLeft: -far,
      ArrowRight: far,
      Home: -Infinity,
      End: Infinity,
    };
    if (event.key === "p") this.onPick(this.peakNode);
    else if (event.key in moves) this.onPick(this.timeline.step(this.moment, moves[event.key]));
    else return;
    event.preventDefault();
  }
}
