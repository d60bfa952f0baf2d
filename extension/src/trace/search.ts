/** Finds nodes by op, name, scope, type or source text. */
import { fill, h, icon, scrollWithin } from "../base/dom";
import { type Graph, shapeText, typeText } from "../graph/data";
import type { GraphPane } from "../graph/pane";

const ROWS = 40;
const FIELD = /^(op|scope|shape|source):(.*)$/;

/** `(1, 7, 768)`, `1x7x768` and `1×7×768` all read alike. */
function normalise(text: string): string {
  return text
    .toLowerCase()
    .replace(/(?<=\d)(\s*[,×]\s*|x)(?=\d)/g, "×")
    .replace(/[([](\d+(?:×\d+)*),?[)\]]/g, " $1 ");
}

/** How well each node matches one word: 0 not at all, 1 by its surroundings, 2 by its own name. */
function matcher(graph: Graph, word: string): (node: number) => number {
  const [, field, term = word] = FIELD.exec(word) ?? [];
  const isShape = /^\d+(×\d+)*$/.test(term);
  // `64` should find 8×64, but not 640.
  const test = isShape ? new RegExp(`(?<!\\w)${term}(?!\\d)`) : null;
  const within = (name: string) => (text: string) =>
    (!field || field === name) && (test?.test(normalise(text)) ?? normalise(text).includes(term));

  // Each table is searched once, however many nodes share its rows.
  const types = graph.types.map(typeText).map(within("shape"));
  const calls = graph.calls.map(
    (call) => within("op")(call.op) || call.outputs.some((t) => types[t]),
  );
  const names = graph.scopeNames.map(({ path, type }) => within("scope")(`${path} ${type}`));
  const scopes: boolean[] = [];
  graph.scopeParent.forEach((parent, scope) => {
    scopes.push(names[graph.scopeName[scope]] || (parent > 0 && scopes[parent]));
  });
  const lines = graph.frames.map((frame) =>
    within("source")(`${graph.textOf(frame)} ${isShape ? "" : graph.placeOf(frame)}`),
  );
  // A stack matches by its innermost line, and by the user's innermost.
  const ownLines: boolean[] = [];
  graph.frames.forEach(({ file, caller }, index) => {
    ownLines.push(graph.files[file].own ? lines[index] : (ownLines[caller] ?? false));
  });
  const labelled = new Set<number>();
  for (const [node, { label }] of graph.notes) if (label && within("op")(label)) labelled.add(node);

  return (node) => {
    if (calls[graph.call[node]] || (labelled.size && labelled.has(node))) return 2;
    const stack = graph.stack[node];
    return Number(scopes[graph.scope[node]] || (stack >= 0 && (lines[stack] || ownLines[stack])));
  };
}

/** The nodes that match every word, those that match by name first, and weights last. */
export function findNodes(graph: Graph, query: string): number[] {
  const words = normalise(query).replace(/:\s+/g, ":").split(/\s+/).filter(Boolean);
  if (!words.length) return [];
  const matchers = words.map((word) => matcher(graph, word));
  const [best, others, weights]: number[][] = [[], [], []];
  for (let node = 0; node < graph.size; node++) {
    let [least, most] = [2, 0];
    for (const matches of matchers) {
      const score = matches(node);
      least = Math.min(least, score);
      most = Math.max(most, score);
    }
    if (!least) continue;
    if (graph.weights.size && graph.weights.has(node)) weights.push(node);
    else (most === 2 ? best : others).push(node);
  }
  return best.concat(others, weights);
}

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
    h("label.jv-field", icon("search"), this.input, this.count),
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
