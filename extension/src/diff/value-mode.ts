/** The side-by-side view's parts for values, and the one pair that all of them show. */
import { type Child, fill, h } from "../base/dom";
import { formatInteger, formatNumber } from "../base/format";
import type { Host } from "../base/view";
import { errorPainter, errorText, type RelativeError } from "../graph/error-paint";
import type { GraphPane, Painter } from "../graph/pane";
import { type Comparison, sizeOf } from "./comparison";
import { sourceLines } from "./lines";
import { PairMaps } from "./maps";
import { ErrorPlot } from "./plot";

const SIDES = [0, 1];
const TONES = { agree: "jv-good", differ: "jv-bad", unsure: "jv-warn" };
/** Values of runs that took longer than this wait to be asked for. */
const COSTLY_MICROSECONDS = 2e6;
/** More suspect lines than this get more room. */
const FEW_LINES = 3;

/** As the verdict and the plot's axis write it, and as the graphs do. */
function errorWords(error: RelativeError): string {
  if (error === null) return "Error not finite";
  const [plain, short] = [formatNumber(error, 2), errorText(error)];
  return short.endsWith("%") ? `Error ${plain} (${short})` : `Error ${plain}`;
}

export class ValueMode {
  private verdict = h("div.jv-sentences", { role: "status" });
  readonly banner = h("div.jv-outcome", { hidden: true }, this.verdict);
  readonly sources = SIDES.map(() => h("div.jv-lines"));
  readonly plot: ErrorPlot;
  readonly maps: PairMaps;
  private count = h("span.jv-muted");
  private toStart = this.button("First divergence", "D", () => this.comparison?.start ?? -1);
  private comparison: Comparison | null = null;
  private pair = -1;
  private isCostly = false;
  /** Where the cameras went to show the pair. While they stay, a resize aims them again. */
  private aimedAt = "";
  private resizes = new ResizeObserver(([{ contentRect }]) => {
    if (contentRect.width && this.aimedAt === this.cameras) this.reveal();
  });

  constructor(
    private panes: GraphPane[],
    private host: Host,
  ) {
    const controls = [
      this.count,
      this.button("Previous", "P", () => this.neighbour(-1)),
      this.button("Next", "N", () => this.neighbour(1)),
      this.toStart,
    ];
    this.resizes.observe(panes[0].element);
    this.maps = new PairMaps(host);
    this.plot = new ErrorPlot(
      controls,
      (pair) => this.describe(pair),
      (pair) => panes[0].graph.weights.has(this.comparison?.nodes[0][pair] ?? -1),
      (pair) => this.pick(pair),
    );
  }

  get isAtStart(): boolean {
    return this.pair === this.comparison?.start;
  }

  private get cameras(): string {
    return this.panes.map(({ camera }) => camera.position).join();
  }

  dispose(): void {
    this.resizes.disconnect();
    this.plot.dispose();
  }

  update(comparison: Comparison | null): void {
    this.comparison = comparison;
    this.banner.hidden = !comparison;
    this.plot.update(comparison);
    if (!comparison) return;
    const { outcome, verdict, divergence } = comparison.data;
    const tone = divergence?.kind === "rounding" ? "jv-warn" : TONES[outcome];
    this.banner.className = `jv-outcome ${tone}`;
    fill(this.verdict, h("b", verdict[0]), " ", verdict.slice(1).join(" "));
    this.toStart.hidden = !divergence;
    const lines = this.panes.map(({ graph }, side) => {
      const stacks = divergence?.suspects[side].map((node) => graph.stack[node]);
      return new Set(stacks).size;
    });
    for (const source of this.sources) {
      source.classList.toggle("jv-tall", Math.max(...lines) > FEW_LINES);
    }
    const times = this.panes.flatMap(({ graph }) => graph.time);
    this.isCostly = times.reduce((a, b) => a + b, 0) > COSTLY_MICROSECONDS;
  }

  setHidden(hidden: boolean): void {
    if (hidden) this.aimedAt = "";
    for (const part of [this.plot.element, this.maps.element, ...this.sources]) {
      part.hidden = hidden;
    }
  }

  painter(side: number): Painter | null {
    if (!this.comparison) return null;
    const errors = this.comparison.errorsByNode(side);
    const results = this.panes[side].graph.results.map(([name, values]) => {
      const found = values.map(([node]) => errors.get(node)).filter((error) => error !== undefined);
      return [name, found.reduce((a, b) => (sizeOf(b) > sizeOf(a) ? b : a), 0)] as const;
    });
    return errorPainter(errors, new Map(results));
  }

  showStart(): void {
    if (this.comparison) this.show(this.comparison.start);
  }

  /** Aims both graphs at the pair again, as when they have just got their size. */
  reveal(): void {
    if (this.pair >= 0) this.show(this.pair);
  }

  /** Takes a selection on one side, and selects what corresponds to it on the other. */
  follow(side: number, ids: number[]): void {
    const { comparison } = this;
    if (!comparison) return;
    this.aimedAt = "";
    const { weights } = this.panes[side].graph;
    const ops = ids.filter((node) => !weights.has(node));
    const pair = comparison.lastPairIn(side, ops.length ? ops : ids);
    const other = this.panes[1 - side];
    const partner = comparison.nodes[1 - side][pair];
    other.select(pair < 0 ? [] : [partner]);
    if (pair >= 0) other.alignWith(this.panes[side], comparison.nodes[side][pair], partner);
    this.draw(pair);
  }

  onKey(event: KeyboardEvent): void {
    const isTyping = (event.target as Element).matches("input, select");
    if (isTyping || event.ctrlKey || event.metaKey || event.altKey || !this.comparison) return;
    // A graph that has the focus keeps the arrows for itself.
    const steps: Record<string, number> = { p: -1, n: 1, arrowleft: -1, arrowright: 1 };
    const key = event.key.toLowerCase();
    if (key !== "d" && !steps[key]) return;
    event.preventDefault();
    this.pick(key === "d" ? this.comparison.start : this.neighbour(steps[key]));
  }

  private button(label: string, key: string, target: () => number): HTMLElement {
    const onclick = () => this.pick(target());
    return h("button.jv-button", { onclick, title: `Key: ${key}` }, label);
  }

  private neighbour(step: number): number {
    if (!this.comparison) return -1;
    const { size, start } = this.comparison;
    return this.pair < 0 ? start : Math.min(Math.max(this.pair + step, 0), size - 1);
  }

  private pick(pair: number): void {
    if (pair < 0) return;
    this.show(pair);
    this.host.select(this.panes[0].selectedIds);
  }

  /** At the divergence, the suspects are selected with the pair. */
  private show(pair: number): void {
    if (!this.comparison) return;
    const { nodes, data } = this.comparison;
    const suspects = pair === data.divergence?.pair ? data.divergence.suspects : [[], []];
    const hasSeveral = suspects.some((ids) => ids.length > 1);
    for (const side of SIDES) {
      const [pane, node] = [this.panes[side], nodes[side][pair]];
      const ids = [...new Set([...suspects[side], node])].sort((a, b) => a - b);
      // Selecting opens scopes, and the last selection that does so aims the camera.
      if (ids.length > 1) pane.select(ids);
      pane.select([node]);
      pane.centreOn(node);
      // The suspects are above the pair.
      const { camera, scene, element } = pane;
      if (hasSeveral && !camera.shows(scene)) camera.panBy(0, element.clientHeight / 4);
      if (ids.length > 1) pane.select(ids, false);
    }
    this.aimedAt = this.cameras;
    this.draw(pair);
  }

  private draw(pair: number): void {
    if (!this.comparison) return;
    const { nodes, data, size } = this.comparison;
    this.pair = pair;
    this.plot.choose(pair);
    const total = formatInteger(size);
    fill(this.count, pair < 0 ? `${total} pairs` : `Pair ${formatInteger(pair + 1)} of ${total}`);
    for (const side of SIDES) {
      const { graph, selection } = this.panes[side];
      const node = pair < 0 ? selection.at(-1) : nodes[side][pair];
      const output = data.outputs[side][pair] ?? 0;
      const lines = node !== undefined && sourceLines(graph, [node, output], selection, this.host);
      fill(this.sources[side], lines);
    }
    this.maps.show(pair, this.head(this.comparison, pair), this.isCostly);
  }

  private head({ data }: Comparison, pair: number): Child {
    if (pair < 0) {
      const text = this.panes.some(({ selection }) => selection.length)
        ? "Nothing in the other run was found to correspond to this, so it was not compared."
        : "Select a node, or a dot in the plot.";
      return h("span.jv-muted", text);
    }
    const whole = data.wholeErrors.find(([at]) => at === pair);
    const [tone, word] = data.differs[pair] ? ["jv-bad", "differs"] : ["jv-good", "agrees"];
    const why = data.errors[pair] ? "in its worst part" : "but for rounding noise";
    return [
      h(
        "div.jv-pair",
        h("span.jv-title", errorWords(data.errors[pair])),
        h("span.jv-badge", { class: tone }, word),
      ),
      whole && h("div.jv-muted", `${why}; over all elements: ${errorText(whole[1])}`),
    ];
  }

  private describe(pair: number): string {
    if (!this.comparison) return "";
    const { nodes, data } = this.comparison;
    const names = this.panes.map(({ graph }, side) => {
      const node = nodes[side][pair];
      const { path } = graph.describeScope(graph.scope[node]);
      const isPlaced = path && !graph.weights.has(node);
      return graph.titleOf(node) + (isPlaced ? ` in ${path}` : "");
    });
    return `${errorWords(data.errors[pair])}: ${[...new Set(names)].join(" and ")}`;
  }
}
