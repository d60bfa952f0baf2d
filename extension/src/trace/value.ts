/** A node's value, fetched from the kernel: statistics, a histogram, and a slice. */
import { fill, focusAround, h, svg } from "../base/dom";
import { formatNumber } from "../base/format";
import type { Host } from "../base/view";
import { AskingSection } from "./asking";
import { facts } from "./parts";
import {
  axisMenus,
  heatMap,
  indexFields,
  pager,
  type Slice,
  type SliceQuery,
  stepper,
  table,
} from "./slice";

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
  /** In a loop: which of the times that it ran this is, and the round of each loop around it. */
  round?: { at: number; of: number; rounds: number[] };
}

/** So few numbers read better than any picture of them. */
const FEW = 8;
const FIRST_SLICE = { axes: null, index: [], row: 0, column: 0 };

function histogram({ histogram: counts, min = 0, max = 0 }: Value): HTMLElement {
  const lead = Math.log10(Math.max(-min, max) / (max - min));
  const digits = Number.isFinite(lead) ? Math.min(Math.max(Math.ceil(lead) + 2, 4), 17) : 4;
  const most = Math.max(...counts);
  const bars = counts.map((count, bin) => {
    const height = count ? Math.max(count / most, 0.03) : 0;
    const from = formatNumber(min + (max / counts.length - min / counts.length) * bin, digits);
    const rect = { x: bin + 0.08, y: 1 - height, width: 0.84, height };
    return svg("rect", rect, svg("title", `${count.toLocaleString("en")} from ${from}`));
  });
  const frame = { viewBox: `0 0 ${counts.length} 1`, preserveAspectRatio: "none" };
  return h(
    "div",
    svg("svg.jv-histogram", frame, { role: "img", "aria-label": "Histogram" }, bars),
    h(
      "div.jv-pair.jv-muted.jv-small",
      h("span", formatNumber(min, digits)),
      h("span", formatNumber(max, digits)),
    ),
  );
}

type Query = SliceQuery & { output: number; round?: number };

export class ValueSection extends AskingSection<Query, Value> {
  protected query: Query = { output: 0, ...FIRST_SLICE };
  private asTable = false;

  constructor(
    host: Host,
    node: number,
    private outputs: number,
    costly: boolean,
  ) {
    const element = h("div.jv-value", { tabindex: -1 });
    super(element, host, { request: "value", node }, costly ? "Compute the value" : null);
  }

  protected show(value: Value): void {
    const { shape, slice, nan, inf, zeros, round } = value;
    const size = shape.reduce((a, b) => a * b, 1);
    const { query } = this;
    const ask = (change: Partial<SliceQuery>) => void this.fetch(change);
    const mode = (label: string, asTable: boolean) => {
      const onclick = () => {
        this.asTable = asTable;
        this.show(value);
      };
      const pressed = String(this.asTable === asTable);
      return h("button", { "aria-pressed": pressed, "aria-label": label, onclick }, label);
    };
    const zoomIn = (row: number, column: number) => {
      this.asTable = true;
      void this.fetch({ row, column });
    };
    const isTiny = slice.table.length === slice.rows && slice.table[0]?.length === slice.columns;
    const alarm = (count: number) => h("span.jv-alarm", count.toLocaleString("en"));
    const pickOutput = (to: number) => this.fetch({ output: to, ...FIRST_SLICE });
    const active = focusAround(this.element);
    const focused = this.element.contains(active) && active?.ariaLabel;
    fill(
      this.element,
      facts([
        round && [
          "Round",
          [
            stepper("Round", round.at, round.of, (to) => void this.fetch({ round: to })),
            h("span.jv-muted", ` of 0–${round.of - 1}`),
            String(round.rounds) !== String(round.at) && ` · round ${round.rounds.join(", ")}`,
          ],
        ],
        this.outputs > 1 && ["Output", stepper("Output", query.output, this.outputs, pickOutput)],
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
          indexFields(shape, query, ask),
          h("span.jv-spacer"),
          !isTiny && h("div.jv-segments", mode("Map", false), mode("Table", true)),
        ),
        axisMenus(shape, query, ask),
        (isTiny ? size > FEW : !this.asTable) && heatMap(slice, zoomIn),
        (isTiny || this.asTable) && [table(slice), pager(slice, ask)],
      ],
    );
    if (!focused) return;
    // Without the focus, keys would go to the notebook.
    const controls = [...this.element.querySelectorAll<HTMLElement>("[aria-label]:enabled")];
    const same = controls.find((control) => control.ariaLabel === focused);
    (same ?? this.element).focus({ preventScroll: true });
  }
}
