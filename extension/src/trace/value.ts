/** A node's value, fetched from the kernel: statistics, a histogram, and a slice. */
import { fill, h, svg } from "../base/dom";
import { formatNumber } from "../base/format";
import type { Host } from "../base/view";
import { facts } from "./parts";

interface Slice {
  rows: number;
  columns: number;
  /** Null where a block is not finite. */
  heat: (number | null)[][];
  row: number;
  column: number;
  table: string[][];
}

interface Value {
  shape: number[];
  complex: boolean;
  nan: number;
  inf: number;
  zeros: number;
  min?: number;
  max?: number;
  mean?: number;
  std?: number;
  histogram: number[];
  slice: Slice;
}

/** Stepping through nodes with the keys should not queue a replay for each. */
const DELAY_MS = 150;
/** So few numbers read better than any picture of them. */
const FEW = 8;
const NEGATIVE = [61, 123, 224];
const POSITIVE = [242, 122, 47];
const NOT_FINITE = [220, 20, 120, 255];

function histogram({ histogram: counts, min = 0, max = 0 }: Value): HTMLElement {
  const most = Math.max(...counts);
  const bars = counts.map((count, bin) => {
    const height = count ? Math.max(count / most, 0.03) : 0;
    const from = formatNumber(min + (max / counts.length - min / counts.length) * bin, 3);
    const rect = { x: bin + 0.08, y: 1 - height, width: 0.84, height };
    return svg("rect", rect, svg("title", `${count.toLocaleString("en")} from ${from}`));
  });
  const frame = { viewBox: `0 0 ${counts.length} 1`, preserveAspectRatio: "none" };
  return h(
    "div",
    svg("svg.jv-histogram", frame, { role: "img", "aria-label": "Histogram" }, bars),
    h("div.jv-pair.jv-muted.jv-small", h("span", formatNumber(min)), h("span", formatNumber(max))),
  );
}

function heatMap({ heat, rows, columns }: Slice, onPick: (row: number, column: number) => void) {
  const [height, width] = [heat.length, heat[0].length];
  const canvas = h("canvas.jv-heat", { width, height, role: "img", "aria-label": "Heat map" });
  const cells = heat.flat();
  const largest = cells.reduce<number>((most, cell) => Math.max(most, Math.abs(cell ?? 0)), 0) || 1;
  // Zero is transparent, so the map suits both themes.
  const pixels = cells.flatMap((cell) =>
    cell === null
      ? NOT_FINITE
      : [...(cell < 0 ? NEGATIVE : POSITIVE), 255 * (Math.abs(cell) / largest) ** 0.7],
  );
  canvas.getContext("2d")?.putImageData(new ImageData(new Uint8ClampedArray(pixels), width), 0, 0);
  canvas.style.aspectRatio = String(Math.min(Math.max(columns / rows, 1.6), rows > 1 ? 4 : 12));
  canvas.title = "Blue is negative, orange positive, magenta not finite. Click to see the numbers.";
  canvas.onclick = ({ offsetX, offsetY }) => {
    const row = Math.floor((offsetY / canvas.clientHeight) * rows);
    onPick(row, Math.floor((offsetX / canvas.clientWidth) * columns));
  };
  return canvas;
}

function table({ table: cells, row, column }: Slice): HTMLElement {
  const cell = (text: string) => h("td", { class: /nan|inf/.test(text) ? "jv-alarm" : "" }, text);
  return h(
    "table.jv-numbers",
    h(
      "tr",
      h("th"),
      cells[0].map((_, offset) => h("th", column + offset)),
    ),
    cells.map((texts, offset) => h("tr", h("th", row + offset), texts.map(cell))),
  );
}

export class ValueSection {
  readonly element = h("div.jv-value");
  private query = { output: 0, index: [] as number[], row: 0, column: 0 };
  private asTable = false;
  private requests = 0;

  /** With `costly`, it waits to be asked, since having a value may take a replay. */
  constructor(
    private host: Host,
    private node: number,
    private outputs: number,
    costly: boolean,
  ) {
    const load = () => {
      fill(this.element, h("div.jv-muted", "Waiting for the kernel…"));
      setTimeout(() => this.element.isConnected && void this.fetch({}), DELAY_MS);
    };
    if (costly) fill(this.element, h("button.jv-button", { onclick: load }, "Compute the value"));
    else load();
  }

  private async fetch(change: Partial<ValueSection["query"]>): Promise<void> {
    Object.assign(this.query, change);
    const request = ++this.requests;
    try {
      const value = await this.host.request?.<Value>("value", { node: this.node, ...this.query });
      if (value && request === this.requests) this.show(value);
    } catch (error) {
      fill(this.element, h("div.jv-muted.jv-message", (error as Error).message));
    }
  }

  private stepper(label: string, at: number, length: number, change: (to: number) => void) {
    const input = h("input.jv-field.jv-index", { type: "number", min: 0, max: length - 1 });
    input.value = String(at);
    input.ariaLabel = label;
    input.title = `${label}, from 0 to ${length - 1}`;
    input.oninput = () => {
      if (input.value) change(Math.min(Math.max(Math.trunc(+input.value), 0), length - 1));
    };
    return input;
  }

  private show(value: Value): void {
    const { shape, slice, nan, inf, zeros } = value;
    const size = shape.reduce((a, b) => a * b, 1);
    const { output, index } = this.query;
    const axes = shape.slice(0, -2).map((length, axis) => {
      const change = (to: number) => shape.map((_, a) => (a === axis ? to : (index[a] ?? 0)));
      const at = index[axis] ?? 0;
      const field = this.stepper(`Axis ${axis}`, at, length, (to) =>
        this.fetch({ index: change(to) }),
      );
      return [length > 1 ? field : "0", ", "];
    });
    const mode = (label: string, asTable: boolean) => {
      const onclick = () => {
        this.asTable = asTable;
        this.show(value);
      };
      return h("button", { "aria-pressed": String(this.asTable === asTable), onclick }, label);
    };
    const zoomIn = (row: number, column: number) => {
      this.asTable = true;
      void this.fetch({ row, column });
    };
    const isTiny = slice.table.length === slice.rows && slice.table[0]?.length === slice.columns;
    const alarm = (count: number) => h("span.jv-alarm", count.toLocaleString("en"));
    const pickOutput = (to: number) => this.fetch({ output: to, index: [], row: 0, column: 0 });
    const focused =
      this.element.contains(document.activeElement) && document.activeElement?.ariaLabel;
    fill(
      this.element,
      facts([
        this.outputs > 1 && ["Output", this.stepper("Output", output, this.outputs, pickOutput)],
        value.complex && ["Complex", "statistics are of magnitudes"],
        size === 1 && ["Value", slice.table[0][0]],
        size === 0 && ["Value", "empty"],
        size > 1 &&
          value.mean !== undefined && [
            "Mean",
            `${formatNumber(value.mean)} ± ${formatNumber(value.std ?? 0)}`,
          ],
        size > 1 && zeros && ["Zeros", `${formatNumber((100 * zeros) / size, 3)}%`],
        size > 1 && nan && ["NaN", alarm(nan)],
        size > 1 && inf && ["Infinite", alarm(inf)],
      ]),
      size > 1 && [
        size > FEW && value.histogram.length > 0 && histogram(value),
        h(
          "div.jv-slice-bar",
          h("span.jv-mono", "[", axes, shape.length > 1 ? ":, :]" : ":]"),
          h("span.jv-spacer"),
          !isTiny && h("div.jv-segments", mode("Map", false), mode("Table", true)),
        ),
        (isTiny ? size > FEW : !this.asTable) && heatMap(slice, zoomIn),
        (isTiny || this.asTable) && table(slice),
      ],
    );
    for (const input of this.element.querySelectorAll("input")) {
      if (input.ariaLabel === focused) input.focus({ preventScroll: true });
    }
  }
}
