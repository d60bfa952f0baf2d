/** A lane for each worker, with a bar for each call. Bars of one state share a path. */
import { fill, h, svg } from "../base/dom";
import { formatTime, plural } from "../base/format";
import { type Call, type ClusterData, hostOf, type State, TONES } from "./data";
import { type Bar, layOut, type Timeline } from "./timeline";

const HEIGHT = 24;
const MARGIN = 4;
const PICK_DISTANCE = 8;
const SHORTEST_DRAG = 5;
/** Later ones are drawn on top. */
const LAYERS: State[] = ["cancelled", "done", "running", "failed"];

export class Lanes {
  private names = h("div.jv-lane-names");
  private plot = h("div.jv-lane-plot");
  private drawing = h("div");
  private brush = h("div.jv-brush", { hidden: true });
  private scale = h("div.jv-lane-scale");
  private whole = h("button.jv-link", { onclick: () => this.zoomTo(null) }, "Show all");
  private span = h("span");
  readonly element = h("div.jv-lanes", h("div.jv-lane-rows", this.names, this.plot), this.scale);

  private observer = new ResizeObserver(() => this.draw());
  private timeline: Timeline = layOut([], 0);
  private workers: string[] = [];
  private window: [number, number] | null = null;
  private selected: number | null = null;
  private pressed: number | null = null;

  constructor(private onPick: (call: Call) => void) {
    this.plot.append(this.drawing, this.brush);
    this.scale.append(this.span, this.whole);
    this.plot.onpointerdown = (event) => {
      this.pressed = this.offsetOf(event);
      this.plot.setPointerCapture(event.pointerId);
    };
    this.plot.onpointermove = (event) => this.onMove(event);
    this.plot.onpointerup = (event) => this.onRelease(event);
    this.observer.observe(this.plot);
  }

  update(calls: Call[], { workers, now, status }: Omit<ClusterData, "calls">): void {
    this.timeline = layOut(calls, now);
    this.workers = [...new Set([...Object.keys(workers), ...this.timeline.bars.keys()])].sort();
    const names = this.workers.map((worker) => {
      const gone = !(worker in workers) && status !== "closed";
      const count = plural(this.timeline.bars.get(worker)?.length ?? 0, "call");
      const threads = worker in workers ? `, ${plural(workers[worker], "thread")}` : "";
      return h(
        "div.jv-lane-name",
        { title: worker + threads, class: gone ? "jv-gone" : "" },
        h("span.jv-mono.jv-clip", hostOf(worker)),
        h("span.jv-muted", gone ? "gone" : count),
      );
    });
    fill(this.names, names.length ? names : h("div.jv-lane-name.jv-muted", "No workers"));
    this.draw();
  }

  select(id: number | null): void {
    this.selected = id;
    this.draw();
  }

  dispose(): void {
    this.observer.disconnect();
  }

  private get range(): [number, number] {
    return this.window ?? [0, this.timeline.length];
  }

  private get width(): number {
    return Math.max(this.plot.clientWidth - 2 * MARGIN, 1);
  }

  private x(time: number): number {
    const [first, last] = this.range;
    const x = MARGIN + ((time - first) / (last - first)) * this.width;
    return Math.min(Math.max(x, -10), this.width + 20);
  }

  private offsetOf(event: PointerEvent): number {
    return event.clientX - this.plot.getBoundingClientRect().left;
  }

  private draw(): void {
    const [first, last] = this.range;
    fill(
      this.drawing,
      this.workers.map((worker) => this.lane(this.timeline.bars.get(worker) ?? [])),
    );
    const cut = this.timeline.cuts.length ? ", with pauses cut out" : "";
    const hint = `${formatTime((last - first) * 1e6)}${cut}. Drag to zoom.`;
    this.span.textContent = this.timeline.bars.size ? hint : "";
    this.whole.hidden = !this.window;
  }

  private lane(bars: Bar[]): SVGElement {
    const tracks = bars.reduce((most, bar) => Math.max(most, bar.track + 1), 1);
    const height = (HEIGHT - 2 * MARGIN) / tracks;
    const outline = ({ call, start, end, track }: Bar) => {
      const narrowest = call.state === "done" ? 1.5 : 3;
      const width = Math.max(this.x(end) - this.x(start) - 1, narrowest).toFixed(1);
      const corner = `${this.x(start).toFixed(1)} ${MARGIN + track * height}`;
      return `M${corner}h${width}v${height - Math.min(tracks - 1, 0.5)}h-${width}z`;
    };
    const path = (name: string, some: Bar[]) =>
      some.length > 0 && svg("path", { class: name, d: some.map(outline).join("") });
    const cuts = this.timeline.cuts.map((at) => `M${this.x(at).toFixed(1)} 0v${HEIGHT}`);
    return svg(
      "svg.jv-lane",
      svg("path.jv-pause", { d: cuts.join("") }),
      LAYERS.map((state) =>
        path(
          `jv-bars ${TONES[state]}`,
          bars.filter(({ call }) => call.state === state),
        ),
      ),
      path(
        "jv-picked-bar",
        bars.filter(({ call }) => call.id === this.selected),
      ),
    );
  }

  /** The call nearest to the pointer. Among several there, a failed one wins. */
  private callAt(event: PointerEvent): Call | undefined {
    const x = this.offsetOf(event);
    const y = (event.clientY - this.plot.getBoundingClientRect().top) / HEIGHT;
    const bars = this.timeline.bars.get(this.workers[Math.floor(y)]) ?? [];
    const tracks = bars.reduce((most, bar) => Math.max(most, bar.track + 1), 1);
    let [best, least] = [undefined as Call | undefined, PICK_DISTANCE];
    for (const { call, start, end, track } of bars) {
      const across = Math.max(this.x(start) - x, x - this.x(end), 0);
      const down = Math.abs((track + 0.5) / tracks - (y % 1));
      const distance = across + down - (call.state === "failed" ? 3 : 0);
      if (distance < least) [best, least] = [call, distance];
    }
    return best;
  }

  private onMove(event: PointerEvent): void {
    if (this.pressed === null) {
      const call = this.callAt(event);
      this.plot.title = call ? `Call ${call.id}: ${call.target}, ${call.state}` : "";
      this.plot.style.cursor = call ? "pointer" : "";
      return;
    }
    const x = this.offsetOf(event);
    this.brush.hidden = Math.abs(x - this.pressed) < SHORTEST_DRAG;
    this.brush.style.left = `${Math.min(x, this.pressed)}px`;
    this.brush.style.width = `${Math.abs(x - this.pressed)}px`;
  }

  private onRelease(event: PointerEvent): void {
    const [from, to] = [this.pressed, this.offsetOf(event)];
    this.pressed = null;
    this.brush.hidden = true;
    if (from === null) return;
    if (Math.abs(to - from) < SHORTEST_DRAG) {
      const call = this.callAt(event);
      if (call) this.onPick(call);
      return;
    }
    const [first, last] = this.range;
    const timeAt = (x: number) => first + ((x - MARGIN) / this.width) * (last - first);
    this.zoomTo([timeAt(Math.min(from, to)), timeAt(Math.max(from, to))]);
  }

  private zoomTo(window: [number, number] | null): void {
    this.window = window;
    this.draw();
  }
}
