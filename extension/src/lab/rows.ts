/** The side panel's entries, from `jitviz.views.lab.listing`. */
import { fill, h } from "../base/dom";

export interface Row {
  /** The object's class. */
  kind: string;
  key: string;
  /** The variable that holds it. */
  name: string | null;
  title: string;
  state: string | null;
  counters: Record<string, number>;
  /** The open scopes, outermost first, as name and class. */
  scopes: [string, string][];
}

export interface Listing {
  rows: Row[];
  unlisted: number;
  counters: Record<string, number>;
}

const GROUPS: Record<string, string[]> = {
  Traces: ["Trace"],
  Tries: ["Watch", "TrieCache"],
  Modules: ["Module", "Method"],
  "Lowered modules": ["LoweredModule", "CompiledFunction", "Debugger", "BackendDebugInfo"],
  Clusters: ["Cluster"],
  Others: [],
};
const PLURALS: Record<string, string> = {
  node: "nodes",
  scope: "scopes",
  step: "steps",
  hit: "hits",
  miss: "misses",
  kernel: "kernels",
  handle: "handles",
  worker: "workers",
};
const TONES: Record<string, string> = {
  running: "jv-live",
  backward: "jv-live",
  failed: "jv-bad",
  lost: "jv-bad",
};

export const isRunning = (row: Row) => TONES[row.state ?? ""] === "jv-live";

export function grouped(rows: Row[]): [string, Row[]][] {
  const groupOf = (row: Row) =>
    Object.keys(GROUPS).find((group) => GROUPS[group].includes(row.kind)) ?? "Others";
  return Object.keys(GROUPS)
    .map((group): [string, Row[]] => [group, rows.filter((row) => groupOf(row) === group)])
    .filter(([, members]) => members.length);
}

export function drawRow(element: HTMLElement, row: Row): void {
  const counters = Object.entries(row.counters).map(
    ([noun, count]) => `${count.toLocaleString("en")} ${(count !== 1 && PLURALS[noun]) || noun}`,
  );
  const about = row.name && row.title;
  element.title = `${row.title}\nOpen as a tab`;
  fill(
    element,
    h(
      "span.jv-lab-row-head",
      h("span.jv-title.jv-clip", { class: row.name ? "jv-lab-name" : "" }, row.name ?? row.title),
      counters.length > 0 && h("span.jv-muted.jv-clip", about),
      h("span.jv-spacer"),
      row.state && h("span.jv-badge", { class: TONES[row.state] }, row.state),
    ),
    h(
      "span.jv-muted.jv-lab-counters",
      counters.map((text) => h("span", text)),
      !counters.length && about,
    ),
    row.scopes.length > 0 &&
      h(
        "span.jv-lab-scopes",
        row.scopes.map(([name, type], depth) =>
          h(
            "span.jv-clip",
            { style: `padding-left: ${Math.min(depth, 8) * 8}px` },
            h("span.jv-mono", name),
            type && h("span.jv-muted", ` ${type}`),
          ),
        ),
      ),
  );
}

export function counterRows(counters: Record<string, number>): HTMLElement[] {
  return Object.entries(counters).map(([name, count]) =>
    h("div.jv-lab-counter", h("span.jv-clip", { title: name }, name), count.toLocaleString("en")),
  );
}
