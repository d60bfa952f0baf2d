/** A bar for each step: its hits and misses above the line, and its time below. */
import { fill, h, svg } from "../base/dom";
import { formatNumber, formatTime } from "../base/format";
import type { Bar } from "./data";
import { normChart } from "./norms";

const FEWEST_SLOTS = 32;
const OPS_HEIGHT = 34;
const TIME_HEIGHT = 16;
const MARK = 5;

export function describe(bar: Bar): string {
  const counts = `hits ${formatNumber(bar.hits)}, misses ${formatNumber(bar.misses)}`;
  const steps =
    bar.first === bar.last ? `Step ${bar.step}` : `Steps ${bar.first} to ${bar.last}, on average`;
  const norm = typeof bar.norm === "number" ? formatNumber(bar.norm) : bar.norm;
  const gradient = norm ? `, ${bar.first === bar.last ? "" : "largest "}gradient norm ${norm}` : "";
  return `${steps}: ${counts}, ${formatTime(bar.time)}${gradient}`;
}

export const barOf = (bars: Bar[], step: number | null) =>
  bars.find((bar) => step !== null && bar.first <= step && step <= bar.last);

export class Timeline {
  private chart = svg("svg.jv-trie-chart", { preserveAspectRatio: "none" });
  private norms = h("div");
  private normLegend = h("span.jv-is-norm", { title: "On a logarithmic scale" }, "gradient norm");
  private faultLegend = h("span.jv-is-nonfinite", "not finite");
  private recompileLegend = h("span.jv-is-recompile", "recompile");
  private caption = h("span.jv-clip");
  private plot = h("div.jv-trie-plot", { tabindex: 0, role: "slider", "aria-label": "Step" });
  readonly element = h(
    "div.jv-trie-timeline",
    h(
      "div.jv-trie-legend.jv-muted",
      this.caption,
      h("span.jv-spacer"),
      this.normLegend,
      this.faultLegend,
      ["hits", "misses", "time"].map((name) => h("span", { class: `jv-is-${name}` }, name)),
      this.recompileLegend,
    ),
    this.plot,
  );
  private bars: Bar[] = [];
  private chosen: Bar | undefined;
  private hovered: number | null = null;

  constructor(private onChoose: (step: number | null) => void) {
    this.plot.append(this.norms, this.chart);
    this.plot.onclick = (event) => onChoose(this.barAt(event)?.step ?? null);
    this.plot.onpointermove = (event) => this.hover(this.barAt(event)?.step ?? null);
    this.plot.onpointerleave = () => this.hover(null);
    this.plot.onkeydown = (event) => this.onKey(event);
  }

  draw(bars: Bar[], step: number | null): void {
    this.bars = bars;
    this.chosen = barOf(bars, step);
    const mostOps = Math.max(1, ...bars.map((bar) => bar.hits + bar.misses));
    // Warm-up may take a hundred times as long as the rest, and would flatten it.
    const times = bars.map((bar) => bar.time).sort((a, b) => a - b);
    const mostTime = Math.min(times.at(-1) ?? 1, 4 * (times[times.length >> 1] ?? 1)) || 1;
    const base = MARK + 1 + OPS_HEIGHT;
    const height = base + 2 + TIME_HEIGHT;
    const drawn = bars.map((bar, x) => {
      const rect = (name: string, y: number, size: number) =>
        size > 0 &&
        svg("rect", { class: `jv-is-${name}`, x: x + 0.08, y, width: 0.84, height: size });
      const hits = (OPS_HEIGHT * bar.hits) / mostOps;
      const misses = Math.max((OPS_HEIGHT * bar.misses) / mostOps, bar.isNew ? 3 : 0);
      return svg(
        "g.jv-trie-bar",
        { "data-step": bar.step },
        svg("rect", { class: bar === this.chosen ? "jv-is-chosen" : "", x, width: 1, height }),
        rect("hits", base - hits, hits),
        rect("misses", Math.max(base - hits - misses, MARK + 1), misses),
        rect("time", base + 2, Math.max(TIME_HEIGHT * Math.min(bar.time / mostTime, 1), 1)),
        bar.recompiled && rect("recompile", 0, MARK),
      );
    });
    this.chart.setAttribute("viewBox", `0 0 ${this.slots} ${height}`);
    this.plot.setAttribute("aria-valuenow", String(step ?? bars.at(-1)?.last ?? 0));
    fill(this.chart, drawn);
    this.normLegend.hidden = bars.every((bar) => bar.norm === undefined);
    this.faultLegend.hidden = !bars.some((bar) => typeof bar.norm === "string");
    this.recompileLegend.hidden = !bars.some((bar) => bar.recompiled);
    fill(this.norms, !this.normLegend.hidden && normChart(bars, this.slots));
    this.hover(this.hovered);
  }

  private get slots(): number {
    return Math.max(this.bars.length, FEWEST_SLOTS);
  }

  private barAt(event: MouseEvent): Bar | undefined {
    const { left, width } = this.chart.getBoundingClientRect();
    return this.bars[Math.floor(((event.clientX - left) / width) * this.slots)];
  }

  private hover(step: number | null): void {
    this.hovered = step;
    const bar = barOf(this.bars, step) ?? this.chosen ?? this.bars.at(-1);
    this.caption.textContent = bar ? describe(bar) : "No step has ended yet";
  }

  private onKey(event: KeyboardEvent): void {
    const last = this.bars.length - 1;
    const at = this.chosen ? this.bars.indexOf(this.chosen) : last + 1;
    const to = { ArrowLeft: at - 1, ArrowRight: at + 1, Home: 0, End: last }[event.key];
    if (to === undefined || last < 0) return;
    event.preventDefault();
    this.onChoose(this.bars[Math.min(Math.max(to, 0), last)].step);
  }
}
