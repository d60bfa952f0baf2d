/** A handle's value in the debugger, beside the source's. */
import { type Child, fill, h } from "../base/dom";
import { formatNumber } from "../base/format";
import type { Host } from "../base/view";
import { formatError, toneOf } from "./measures";

interface Statistics {
  shape: number[];
  nan: number;
  inf: number;
  min?: number;
  max?: number;
  mean?: number;
}

interface Values {
  source: Statistics;
  /** Null until its kernel has run. */
  lowered: Statistics | null;
  why?: string;
  /** No kernel gave it, so it has no error to speak of. */
  isWorkedOut?: boolean;
  error?: number | null;
  worst?: { index: number[]; lowered: string; source: string };
}

/** Stepping quickly should not queue a request for each stop. */
const DELAY_MS = 120;

function table({ source, lowered, worst, error, isWorkedOut }: Values): HTMLElement {
  const row = (title: string, cell: (side: Statistics) => Child) =>
    h("tr", h("th", title), h("td", lowered ? cell(lowered) : ""), h("td", cell(source)));
  const number = (value?: number) => (value === undefined ? "" : formatNumber(value));
  const count = (key: "nan" | "inf", title: string) =>
    !!(source[key] || lowered?.[key]) &&
    row(title, (side) => h("span", { class: side[key] > source[key] && "jv-alarm" }, side[key]));
  const relative = error ?? Infinity;
  const badge = h("span.jv-badge", { class: toneOf(relative) }, `off by ${formatError(relative)}`);
  return h(
    "table.jv-sides",
    h(
      "tr",
      h("th", error !== undefined && badge),
      h("th", isWorkedOut ? "Worked out" : "Lowered"),
      h("th", "Source"),
    ),
    row("Least", ({ min }) => number(min)),
    row("Greatest", ({ max }) => number(max)),
    row("Mean", ({ mean }) => number(mean)),
    count("nan", "NaN"),
    count("inf", "Infinite"),
    worst &&
      error !== 0 &&
      h(
        "tr",
        h("th", `Worst, [${worst.index.join(", ")}]`),
        h("td", worst.lowered),
        h("td", worst.source),
      ),
  );
}

export function valuesOf(host: Host, handle: number): HTMLElement {
  const element = h("div.jv-values", h("div.jv-muted", "Waiting for the kernel…"));
  const fetch = async () => {
    try {
      const values = await host.request?.<Values>("value", { handle });
      if (values) fill(element, table(values), values.why && h("div.jv-muted", values.why));
    } catch (error) {
      fill(element, h("div.jv-muted", (error as Error).message));
    }
  };
  setTimeout(() => element.isConnected && void fetch(), DELAY_MS);
  return element;
}
