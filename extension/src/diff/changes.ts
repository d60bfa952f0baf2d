/** The list of differences. What follows from one, or only repeats it, is folded under it. */
import { fill, h, icon, scrollWithin } from "../base/dom";
import { plural } from "../base/format";
import type { Graph } from "../graph/data";

export type ChangeKind = "added" | "removed" | "changed";
export type Pair<Member> = [Member, Member];

export interface Change {
  change: ChangeKind;
  /** On each side: the node that stands for it, and all that it covers. */
  node: Pair<number | null>;
  nodes: Pair<number[]>;
  detail: string;
  /** The index of the change that explains it, and that of the first one just like it. */
  follows?: number | null;
  repeats?: number | null;
}

export const TONES = { added: "jv-good", removed: "jv-bad", changed: "jv-warn" };
const ROWS = 200;

export class ChangeList {
  readonly element = h("div.jv-changes");
  changes: Change[] = [];
  /** By the index of each change that heads a fold: those under it. */
  folds = new Map<number, number[]>();
  private heads: number[] = [];
  private open = new Set<number>();

  constructor(private onPick: (index: number) => void) {}

  update(changes: Change[]): void {
    this.changes = changes;
    this.heads = [];
    this.folds = new Map();
    changes.forEach(({ follows, repeats }, index) => {
      const head = this.heads[follows ?? repeats ?? -1] ?? index;
      this.heads.push(head);
      if (head === index) this.folds.set(index, []);
      else this.folds.get(head)?.push(index);
    });
  }

  /** The change that is `by` rows on from `cursor`, going round at the ends. */
  step(cursor: number, by: number): number {
    const shown = this.shown();
    const at = shown.indexOf(this.rowOf(cursor));
    return shown[((at < 0 && by < 0 ? 0 : at) + by + shown.length) % shown.length];
  }

  draw(graphs: Graph[], cursor: number): void {
    const shown = this.shown();
    const at = shown.indexOf(this.rowOf(cursor));
    const first = Math.max(at, 0) - (Math.max(at, 0) % ROWS);
    const rows = shown.slice(first, first + ROWS).map((index) => {
      const toggle = () => {
        if (!this.open.delete(index)) this.open.add(index);
        this.onPick(index);
      };
      return this.row(graphs, index, toggle);
    });
    const more = shown.length - rows.length;
    const { scrollTop } = this.element;
    fill(
      this.element,
      h("table.jv-table", h("tbody", rows)),
      more > 0 && h("div.jv-notice", `Next and Previous reach ${more.toLocaleString("en")} more.`),
    );
    this.element.scrollTop = scrollTop;
    const selected = rows[at - first];
    selected?.classList.add("jv-selected");
    if (selected) scrollWithin(this.element, selected);
  }

  private shown(): number[] {
    return [...this.folds].flatMap(([head, under]) => [
      head,
      ...(this.open.has(head) ? under : []),
    ]);
  }

  private rowOf(index: number): number {
    return this.open.has(this.heads[index]) ? index : this.heads[index];
  }

  private row(graphs: Graph[], index: number, toggle: () => void): HTMLElement {
    const { change, node, detail } = this.changes[index];
    const graph = graphs[node[0] === null ? 1 : 0];
    const id = node[0] ?? node[1] ?? 0;
    const frame = graph.frames[graph.stack[id]];
    const { path } = graph.describeScope(graph.scope[id]);
    const place = [path, frame && graph.placeOf(frame).split("/").at(-1)]
      .filter(Boolean)
      .join(" · ");
    return h(
      "tr",
      { onclick: () => this.onPick(index), class: this.folds.has(index) ? "" : "jv-folded" },
      h("td", h("span.jv-badge", { class: TONES[change] }, change)),
      h("td.jv-clip", { title: graph.titleOf(id) }, graph.titleOf(id)),
      h("td.jv-what", detail, this.foldButton(index, toggle)),
      h("td.jv-muted.jv-clip", { title: place }, place),
    );
  }

  private foldButton(index: number, toggle: () => void): HTMLElement | null {
    const under = this.folds.get(index) ?? [];
    if (!under.length) return null;
    const alike = under.filter((at) => typeof this.changes[at].repeats === "number").length;
    const following = under.length - alike;
    const counts = [
      alike && `${alike.toLocaleString("en")} more like it`,
      following && plural(following, "consequence"),
    ];
    const isOpen = this.open.has(index);
    const onclick = (event: Event) => {
      event.stopPropagation();
      toggle();
    };
    return h(
      "button.jv-link.jv-fold",
      { "aria-expanded": String(isOpen), onclick },
      icon(isOpen ? "down" : "right"),
      counts.filter(Boolean).join(", "),
    );
  }
}
