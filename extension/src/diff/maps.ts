/** A pair's two values and their difference, fetched from the kernel, at one slice and scale. */
import { type Child, fill, h } from "../base/dom";
import { formatNumber } from "../base/format";
import { LastRequest } from "../base/last-request";
import type { Host } from "../base/view";
import {
  axisMenus,
  heatMap,
  indexFields,
  pager,
  peakOf,
  type Slice,
  type SliceQuery,
  table,
} from "../trace/slice";

interface Reply {
  shapes: number[][];
  index: number[];
  largest: { at: number[]; difference: string } | null;
  /** The third is the difference, which there is only if the elements correspond. */
  slices: Slice[];
}

/** So few numbers read better than any picture of them. */
const FEW = 8;
const NAMES = ["First", "Second", "Second − first"];

/** The power of ten that makes a small difference visible on the values' scale. */
function magnification(scale: number, difference: number): number {
  return difference ? 10 ** Math.max(Math.floor(Math.log10(scale / difference)), 0) : 1;
}

export class PairMaps {
  private head = h("div.jv-maps-head");
  private body = h("div.jv-value.jv-maps-body", { tabindex: -1 });
  readonly element = h("aside.jv-maps", { "aria-label": "Values" }, this.head, this.body);
  private pair = -1;
  private query: Partial<SliceQuery> = {};
  private asTable = false;
  private requests: LastRequest;
  private hasKernel: boolean;

  constructor(host: Host) {
    this.requests = new LastRequest(host);
    this.hasKernel = !!host.request;
  }

  /** With `costly`, it waits to be asked, since having the values takes two replays. */
  show(pair: number, head: Child, costly: boolean): void {
    fill(this.head, head);
    if (pair === this.pair) return;
    [this.pair, this.query] = [pair, {}];
    this.requests.cancel();
    const load = () => {
      this.say("Waiting for the kernel…");
      this.requests.soon(() => this.fetch({}));
    };
    if (pair < 0) fill(this.body);
    else if (!this.hasKernel) this.disconnect();
    else if (costly)
      fill(this.body, h("button.jv-button", { onclick: load }, "Compute the values"));
    else load();
  }

  disconnect(): void {
    this.hasKernel = false;
    this.requests.cancel();
    if (this.pair >= 0) this.say("The two values and their difference need a running kernel.");
  }

  private say(text: string): void {
    fill(this.body, h("div.jv-muted.jv-message", text));
  }

  private fetch(change: Partial<SliceQuery>): Promise<void> {
    Object.assign(this.query, change);
    return this.requests.send<Reply>(
      "pair",
      { pair: this.pair, ...this.query },
      (reply) => this.draw(reply),
      (message) => this.say(message),
    );
  }

  private draw(reply: Reply): void {
    const { shapes, slices, largest, index } = reply;
    const [shape] = shapes;
    const size = Math.max(...slices.map(({ rows, columns }) => rows * columns));
    if (!size) return this.say("Both are empty.");
    const query = { axes: null, row: 0, column: 0, ...this.query, index };
    const ask = (change: Partial<SliceQuery>) => void this.fetch(change);
    const asTable = this.asTable || size <= FEW;
    const mode = (label: string, isTable: boolean) => {
      const onclick = () => {
        this.asTable = isTable;
        this.draw(reply);
      };
      return h("button", { "aria-pressed": String(asTable === isTable), onclick }, label);
    };
    const hasDifference = slices.length === NAMES.length;
    const where = largest?.at.length ? ` at [${largest.at.join(", ")}]` : "";
    const note = !hasDifference
      ? `The shapes ${shapes.map((sides) => sides.join("×")).join(" and ")} have no difference.`
      : largest?.difference === "0"
        ? "All elements are equal."
        : `Largest difference ${largest?.difference}${where}`;
    fill(
      this.body,
      h("div.jv-muted", note),
      h(
        "div.jv-slice-bar",
        shape.length > 0 && indexFields(shape, query, ask),
        h("span.jv-spacer"),
        size > FEW && h("div.jv-segments", mode("Map", false), mode("Table", true)),
      ),
      asTable ? this.tables(slices, ask) : this.maps(slices, ask),
      hasDifference && axisMenus(shape, query, ask),
    );
  }

  private tables(slices: Slice[], ask: (change: Partial<SliceQuery>) => void): Child {
    return [
      slices[0].rows > 0 && pager(slices[0], ask),
      slices.map((slice, at) => [h("b", NAMES[at]), slice.rows > 0 && table(slice)]),
    ];
  }

  private maps(slices: Slice[], ask: (change: Partial<SliceQuery>) => void): Child {
    const peaks = slices.map(peakOf);
    const scale = Math.max(...peaks) || 1;
    const zoomIn = (row: number, column: number) => {
      this.asTable = true;
      ask({ row, column });
    };
    return slices.map((slice, at) => {
      const times = at === 2 ? magnification(scale, peaks[at]) : 1;
      const isZero = slice.heat.every((cells) => cells.every((cell) => cell === 0));
      const range = isZero ? "0 throughout" : `±${formatNumber(scale / times, 2)}`;
      const factor = times < 1e4 ? times : `1e${Math.round(Math.log10(times))}`;
      const label = times > 1 ? `magnified ${factor}×, ${range}` : range;
      return h(
        "div.jv-map",
        h("div.jv-pair", h("b", NAMES[at]), h("span.jv-muted.jv-clip", { title: label }, label)),
        slice.rows > 0 && heatMap(slice, zoomIn, scale / times),
      );
    });
  }
}
