/** The scope pane: the stack that is open now, an icicle of time, and the scope tree. */
import { fill, h, icon, scrollWithin } from "../base/dom";
import { formatCount, formatTime } from "../base/format";
import { namesOf, timesOf } from "../graph/faces";
import { runsText } from "../graph/flows";
import type { Item } from "../graph/item";
import type { GraphPane } from "../graph/pane";
import { Icicle } from "./icicle";
import { clockOf, type Run } from "./run";

const STACK_ROWS = 5;
const DEEPEST_INDENT = 10;

const isListed = (item: Item) => (item.isGroup && item.role !== "statement") || item.scope >= 0;

export class Scopes {
  private stack = h("div.jv-stack", { "aria-label": "Open scopes" });
  private icicle: Icicle;
  private timeTitle = h("span", "Time");
  private tree = h("div.jv-tree", { role: "tree" });
  readonly element = h("div.jv-scopes");
  /** Rows that the user unfolded or folded here. The others follow the graph. */
  private choices = new Map<Item["key"], boolean>();
  private items = new WeakMap<Element, Item>();
  private scrolledTo: Item["key"] | undefined;

  constructor(private pane: GraphPane) {
    this.icicle = new Icicle(pane);
    const titles = [...["Scope", "Ops", "Params"].map((title) => h("span", title)), this.timeTitle];
    this.element.append(
      this.stack,
      this.icicle.element,
      h("div.jv-scope.jv-muted", titles),
      this.tree,
    );
    // On the press, since a running trace may replace the row before the release.
    this.tree.onmousedown = ({ target, detail }) => {
      const item = this.items.get((target as Element).closest(".jv-scope") ?? this.tree);
      if (!item) return;
      if ((target as Element).closest(".jv-twisty")) {
        this.choices.set(item.key, !this.isUnfolded(item));
        this.drawTree();
      } else if (detail < 2) {
        pane.choose(item.parent ? item : null);
      } else if (item.isGroup && item.parent) {
        this.choices.delete(item.key);
        pane.toggle(item);
      }
    };
  }

  draw(run: Run | null, connected: boolean): void {
    const { outline } = this.pane;
    const hasTimes = run?.running || outline.timeOf(outline.root) > 0;
    this.timeTitle.textContent = hasTimes ? clockOf(run).column : "";
    this.timeTitle.title = clockOf(run).why;
    this.drawStack(connected ? run : null);
    this.icicle.draw();
    this.drawTree();
  }

  private drawStack(run: Run | null): void {
    const { graph } = this.pane;
    this.stack.hidden = !run?.running;
    if (!run?.running) return;
    const rows = [0, ...graph.lineageOf(run.openScope ?? 0)].slice(-STACK_ROWS).map((scope) => {
      const { name, type } = graph.describeScope(scope);
      return h(
        "div.jv-pair",
        h("span.jv-clip", name || type || graph.name),
        h("span.jv-muted.jv-clip", name && type),
      );
    });
    fill(this.stack, h("div.jv-heading", "Open now"), rows);
  }

  private isUnfolded(item: Item): boolean {
    return this.choices.get(item.key) ?? this.pane.isOpen(item);
  }

  private drawTree(): void {
    const { outline, current } = this.pane;
    const marked = current?.lineage().findLast(isListed);
    const moved = marked?.key !== this.scrolledTo;
    for (const outer of moved && marked ? marked.lineage().slice(0, -1) : []) {
      if (this.choices.get(outer.key) === false) this.choices.delete(outer.key);
    }
    this.scrolledTo = marked?.key;
    const rows: HTMLElement[] = [];
    const pending: [Item, number][] = [[outline.root, 0]];
    for (let next = pending.pop(); next; next = pending.pop()) {
      const [item, depth] = next;
      // Asking for a closed group's children would fold it, which is work for later.
      const canUnfold = item.parts.some(isListed) || item.parts.length > 120;
      const unfolded = canUnfold && this.isUnfolded(item);
      rows.push(this.row(item, depth, canUnfold ? unfolded : null, item === marked));
      const children = unfolded ? outline.children(item).filter(isListed) : [];
      for (const child of children.reverse()) pending.push([child, depth + 1]);
    }
    fill(this.tree, rows);
    const selected = this.tree.querySelector(".jv-selected");
    if (moved && selected) scrollWithin(this.tree, selected);
  }

  private row(item: Item, depth: number, unfolded: boolean | null, selected: boolean): HTMLElement {
    const { outline, graph } = this.pane;
    const [name, type] = namesOf(graph, item);
    const { ops, parameters } = outline.summaryOf(item);
    const time = outline.timeOf(item);
    const share = (100 * time) / (outline.timeOf(outline.root) || 1);
    const remark = timesOf(item) || runsText(graph, item.scope);
    const row = h(
      "div.jv-scope.jv-row",
      { role: "treeitem", "aria-level": depth + 1, "aria-selected": String(selected) },
      {
        "aria-expanded": unfolded !== null && String(unfolded),
        class: selected ? "jv-selected" : "",
      },
      h(
        "span.jv-scope-name",
        {
          style: `padding-left: ${Math.min(depth, DEEPEST_INDENT) * 8}px`,
          title: `${name} ${type}`,
        },
        unfolded === null
          ? h("span.jv-icon")
          : h("span.jv-twisty", icon(unfolded ? "down" : "right")),
        h("span.jv-clip", name, h("span.jv-muted", remark && ` ${remark}`)),
      ),
      h("span", ops < 1e4 ? ops.toLocaleString("en") : formatCount(ops)),
      h("span", parameters > 0 && formatCount(parameters)),
      h("span.jv-time", { style: `--jv-share: ${share}%` }, time > 0 && formatTime(time)),
    );
    this.items.set(row, item);
    return row;
  }
}
