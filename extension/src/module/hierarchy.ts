/** A module's submodules and weights, as a tree that opens in place. */
import { type Child, fill, h, icon } from "../base/dom";
import { formatCount } from "../base/format";

export interface ModuleRow {
  name: string;
  /** The parent's row, which comes before this one, or -1. */
  parent: number;
  type: string;
  weights: { name: string; type: string; count: number }[];
}

const INDENT = 12;

export class Hierarchy {
  readonly element = h("div.jv-hierarchy", { role: "tree", "aria-label": "Hierarchy" });
  private rows: ModuleRow[] = [];
  private children: number[][] = [];
  private counts: number[] = [];
  private open = new Set([0]);
  private used = new Set<number>();
  private chosen = -1;

  constructor(private onChoose: (row: number) => void) {}

  get parameterCount(): number {
    return this.counts[0];
  }

  update(rows: ModuleRow[]): void {
    this.rows = rows;
    this.children = rows.map(() => []);
    this.counts = rows.map((row) => row.weights.reduce((sum, { count }) => sum + count, 0));
    rows.forEach(({ parent }, row) => this.children[parent]?.push(row));
    for (let row = rows.length - 1; row > 0; row--) {
      this.counts[rows[row].parent] += this.counts[row];
    }
  }

  /** Whether `row` is `outer`, or lies inside it. */
  isWithin(row: number, outer: number): boolean {
    while (row > outer) row = this.rows[row].parent;
    return row === outer;
  }

  /** Dims the submodules that the open method does not run. */
  showUse(owners: number[]): void {
    this.used.clear();
    for (let row of owners.length ? new Set(owners) : this.rows.keys()) {
      for (; row >= 0 && !this.used.has(row); row = this.rows[row].parent) this.used.add(row);
    }
    this.reveal(-1);
  }

  reveal(row: number): void {
    this.chosen = row;
    for (let outer = this.rows[row]?.parent ?? -1; outer >= 0; outer = this.rows[outer].parent) {
      this.open.add(outer);
    }
    this.draw();
  }

  private draw(): void {
    const lines: Child[] = [];
    const pending = [[0, 0]];
    for (let next = pending.pop(); next; next = pending.pop()) {
      const [row, depth] = next;
      lines.push(this.line(row, depth));
      if (!this.open.has(row)) continue;
      lines.push(this.rows[row].weights.map((weight) => weightLine(weight, depth + 1)));
      for (const child of [...this.children[row]].reverse()) pending.push([child, depth + 1]);
    }
    fill(this.element, lines);
  }

  private line(row: number, depth: number): HTMLElement {
    const { name, type, weights } = this.rows[row];
    const opens = weights.length + this.children[row].length > 0;
    const isOpen = this.open.has(row);
    const onclick = () => {
      if (isOpen && this.chosen === row) this.open.delete(row);
      else this.open.add(row);
      this.onChoose(row);
      this.reveal(row);
    };
    const line = h(
      "button.jv-member",
      { role: "treeitem", onclick, title: `${name} ${type}`.trim() },
      { "aria-expanded": opens && String(isOpen), "aria-level": depth + 1 },
      opens ? icon(isOpen ? "down" : "right") : h("span.jv-icon"),
      h("span.jv-clip", name || type),
      h("span.jv-muted.jv-clip", name && type),
      this.counts[row] > 0 && h("span.jv-figure", formatCount(this.counts[row])),
    );
    line.style.paddingLeft = `${6 + depth * INDENT}px`;
    line.classList.toggle("jv-selected", row === this.chosen);
    line.classList.toggle("jv-unused", !this.used.has(row));
    return line;
  }
}

function weightLine({ name, type }: ModuleRow["weights"][number], depth: number): HTMLElement {
  const line = h(
    "div.jv-member.jv-mono",
    { title: `${name}: ${type}` },
    h("span.jv-clip", name),
    h("span.jv-figure", type.slice(type.indexOf("["))),
  );
  line.style.paddingLeft = `${12 + depth * INDENT}px`;
  return line;
}
