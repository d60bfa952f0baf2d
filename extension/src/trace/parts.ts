/** Pieces that the side panes share. */
import { type Child, h } from "../base/dom";
import type { GraphPane } from "../graph/pane";

const MOST_LINKS = 12;

export function section(title: Child, ...content: Child[]): HTMLElement {
  return h("section", h("div.jv-heading", title), content);
}

export type Fact = [name: Child, value: Child] | false | undefined | "" | 0;

/** A two-column list. Facts that are not arrays are left out. */
export function facts(rows: Fact[]): HTMLElement {
  return h(
    "div.jv-facts",
    rows.map((row) => !!row && [h("span.jv-muted.jv-clip", row[0]), h("span", row[1])]),
  );
}

export function nodeLink(pane: GraphPane, node: number, text = pane.graph.titleOf(node)) {
  const [id] = pane.graph.ids.of([node]);
  const attributes = { onclick: () => pane.pick([node]), title: `${text} (node ${id})` };
  return h("button.jv-link.jv-clip", attributes, text);
}

/** A row for each of the first few nodes, and a count of the rest. */
export function nodeList(pane: GraphPane, nodes: number[]): Child {
  const { graph } = pane;
  const rows = nodes.slice(0, MOST_LINKS).map((node) => {
    const frame = graph.frames[graph.stack[node]];
    const place = graph.describeScope(graph.scope[node]).path || (frame && graph.placeOf(frame));
    return h(
      "div.jv-pair",
      nodeLink(pane, node),
      h("span.jv-muted.jv-clip", { title: place }, place),
    );
  });
  const more = nodes.length - rows.length;
  return [rows, more > 0 && h("div.jv-muted", `and ${more.toLocaleString("en")} more`)];
}

/** Many notices scroll, so that they leave the graph its room. */
export function noticeList(notices: string[]): Child {
  const rows = notices.map((notice) => h("div.jv-notice.jv-warn.jv-message", notice));
  return rows.length > 0 && h("div.jv-notice-list", rows);
}
