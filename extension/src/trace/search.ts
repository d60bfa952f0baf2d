/** The search box, and its list of matches. */
import { fill, h, icon, scrollWithin } from "../base/dom";
import { type Graph, shapeText } from "../graph/data";
import type { GraphPane } from "../graph/pane";
import { findNodes } from "./query";

const ROWS = 40;

export class Search {
  readonly input = h("input", {
    type: "text",
    role: "searchbox",
    placeholder: "Search",
    title: "Op, scope, shape or source text. Narrow a word with op:, scope:, shape: or source:",
    "aria-label": "Search",
    spellcheck: "false",
  });
  private count = h("span.jv-muted.jv-search-count");
  private list = h("div.jv-results", { role: "listbox", hidden: true });
  readonly element = h(
    "div.jv-search",
    h("label.jv-field.jv-search-field", icon("search"), this.input, this.count),
    this.list,
  );
  private found: number[] = [];
  private cursor = -1;
  private searched: { graph: Graph; size: number } | null = null;

  constructor(private pane: GraphPane) {
    this.input.oninput = () => {
      this.cursor = -1;
      this.run();
      this.showList();
    };
    this.input.onfocus = () => this.showList();
    this.input.onblur = () => (this.list.hidden = true);
    this.input.onkeydown = (event) => this.onKey(event);
    // A press on the list must not take the focus, or the list would close under the click.
    this.list.onmousedown = (event) => event.preventDefault();
  }

  /** Searches again if the graph has grown. */
  refresh(): void {
    const { graph } = this.pane;
    if (!this.input.value || (this.searched?.graph === graph && this.searched.size === graph.size))
      return;
    const listed = this.found.length;
    this.run();
    if (!this.list.hidden && listed < ROWS && listed !== this.found.length) this.showList();
  }

  private run(): void {
    this.pane.flush();
    const { graph } = this.pane;
    this.searched = { graph, size: graph.size };
    this.found = findNodes(graph, this.input.value);
    this.showCount();
    this.pane.markMatches(this.found);
  }

  private showCount(): void {
    const place = this.cursor < 0 ? "" : `${(this.cursor + 1).toLocaleString("en")}/`;
    this.count.textContent =
      this.input.value.trim() && place + this.found.length.toLocaleString("en");
  }

  private showList(): void {
    const { graph } = this.pane;
    const first = Math.max(this.cursor, 0) - (Math.max(this.cursor, 0) % ROWS);
    const rows = this.found.slice(first, first + ROWS).map((node, offset) => {
      const type = graph.typeOf(node);
      const frame = graph.frames[graph.stack[node]];
      const onclick = () => {
        this.go(first + offset);
        this.pane.focus();
      };
      return h(
        "div.jv-result",
        { role: "option", "aria-selected": String(first + offset === this.cursor), onclick },
        h("b.jv-clip", graph.titleOf(node)),
        h("span.jv-muted", type && shapeText(type)),
        h(
          "span.jv-muted.jv-clip",
          graph.describeScope(graph.scope[node]).path || (frame && graph.textOf(frame)),
        ),
      );
    });
    const more = this.found.length - first - rows.length;
    const footer = !rows.length
      ? "Nothing matches"
      : more > 0 && `and ${more.toLocaleString("en")} more`;
    fill(this.list, rows, footer && h("div.jv-result.jv-muted", footer));
    this.list.hidden = !this.input.value.trim();
    const chosen = rows[this.cursor - first];
    if (chosen) scrollWithin(this.list, chosen);
  }

  private go(cursor: number): void {
    if (!this.found.length) return;
    this.cursor = (cursor + this.found.length) % this.found.length;
    this.showCount();
    this.pane.pick([this.found[this.cursor]]);
  }

  private onKey(event: KeyboardEvent): void {
    const back = event.key === "ArrowUp" || event.shiftKey;
    if (["ArrowUp", "ArrowDown", "Enter"].includes(event.key)) {
      this.go(back ? Math.max(this.cursor, 0) - 1 : this.cursor + 1);
      if (event.key === "Enter") this.list.hidden = true;
      else this.showList();
    } else if (event.key === "Escape") {
      this.input.value = "";
      this.run();
      this.pane.focus();
    } else {
      return;
    }
    event.preventDefault();
    event.stopPropagation();
  }
}
