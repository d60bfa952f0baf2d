/** The view of a module: its methods and hierarchy, beside the open method's graph. */
import { addStyle, fill, h } from "../base/dom";
import { formatCount, plural } from "../base/format";
import type { Host, View } from "../base/view";
import { Ids } from "../graph/data";
import type { TraceData } from "../trace/run";
import { TraceView } from "../trace/view";
import { Hierarchy, type ModuleRow } from "./hierarchy";
import css from "./module.css";

interface MethodData {
  name: string;
  arguments: string[];
  nodes: number;
  trace: TraceData;
  /** For each node, the row of its submodule. */
  owners: number[];
  /** Of older notebooks: the rows of the submodules that run in its subgraphs. */
  nested?: number[];
  /** The ids of its parameters' nodes. */
  weights: number[];
}

interface ModuleData {
  modules: ModuleRow[];
  methods: MethodData[];
}

export class ModuleView implements View<ModuleData> {
  private title = h("div.jv-toolbar");
  private list = h("div.jv-methods", { role: "tablist", "aria-label": "Methods" });
  private hierarchy = new Hierarchy((row) => this.selectSubmodule(row));
  private toggle: HTMLElement = h(
    "button.jv-button.jv-hierarchy-toggle",
    { "aria-expanded": "false", onclick: () => this.toggleHierarchy() },
    "Hierarchy",
  );
  private stage = h("div.jv-method-graphs");
  private element: HTMLElement;

  private methods: MethodData[] = [];
  /** Opened methods stay, so that each keeps its zoom and selection. */
  private graphs = new Map<number, { view: TraceView; element: HTMLElement }>();
  private current = 0;
  private connected = true;

  constructor(
    root: HTMLElement,
    private host: Host,
  ) {
    addStyle(css);
    const members = h(
      "div.jv-members",
      h("div.jv-heading", "Methods"),
      this.list,
      h("div.jv-heading", "Hierarchy"),
      this.hierarchy.element,
    );
    this.element = h("div.jv-module", h("nav", this.title, members), this.stage);
    root.append(this.element);
  }

  update({ modules, methods }: ModuleData): void {
    this.methods = methods;
    this.hierarchy.update(modules);
    const count = this.hierarchy.parameterCount;
    fill(
      this.title,
      h("span.jv-title", modules[0].type),
      h("span.jv-spacer"),
      count > 0 && h("span.jv-muted", `${formatCount(count)} parameter${count > 1 ? "s" : ""}`),
      this.toggle,
    );
    for (const [index, { view }] of this.graphs) view.update(methods[index].trace, true);
    if (methods.length) {
      this.open(this.current);
    } else {
      this.hierarchy.showUse([]);
      fill(this.stage, h("div.jv-notice", "No method of this module was traced."));
    }
  }

  setSelection(ids: number[]): void {
    const fits = (method?: MethodData) =>
      ids.every((id) => method?.trace.graph.ids?.includes(id) ?? id < (method?.nodes ?? 0));
    const fitting = this.methods.findIndex(fits);
    if (!fits(this.methods[this.current]) && fitting >= 0) this.open(fitting);
    this.graphs.get(this.current)?.view.setSelection(ids);
    this.follow(ids);
  }

  disconnect(): void {
    this.connected = false;
    for (const { view } of this.graphs.values()) view.disconnect();
  }

  dispose(): void {
    for (const { view } of this.graphs.values()) view.dispose();
    this.element.remove();
  }

  private get ids(): Ids {
    return new Ids(this.methods[this.current]?.trace.graph.ids);
  }

  private toggleHierarchy(): void {
    this.toggle.ariaExpanded = String(this.toggle.ariaExpanded !== "true");
  }

  private open(index: number): void {
    this.current = index;
    for (const [other, { element }] of this.graphs) element.hidden = other !== index;
    if (!this.graphs.has(index)) {
      const element = h("div.jv-method-graph");
      this.stage.append(element);
      const view = new TraceView(element, this.hostOf(index));
      this.graphs.set(index, { view, element });
      view.update(this.methods[index].trace, true);
      if (!this.connected) view.disconnect();
    }
    fill(
      this.list,
      this.methods.map((method, row) => this.methodLine(method, row)),
    );
    this.hierarchy.showUse([...this.methods[index].owners, ...(this.methods[index].nested ?? [])]);
  }

  private methodLine(method: MethodData, index: number): HTMLElement {
    const signature = `(${method.arguments.join(", ")})`;
    const onclick = () => {
      this.open(index);
      this.host.select([...(this.graphs.get(index)?.view.pane.selectedIds ?? [])]);
    };
    const isOpen = index === this.current;
    return h(
      "button.jv-member",
      { role: "tab", "aria-selected": String(isOpen), class: isOpen ? "jv-selected" : "" },
      { onclick, title: method.name + signature },
      h("span.jv-clip", method.name, h("span.jv-muted", signature)),
      h("span.jv-figure", plural(method.nodes, "node")),
    );
  }

  private hostOf(method: number): Host {
    const { host } = this;
    const request = host.request?.bind(host);
    return {
      select: (ids) => {
        this.follow(ids);
        host.select(ids);
      },
      request: request && ((name, args = {}) => request("forward", { method, name, args })),
      openSource: host.openSource?.bind(host),
    };
  }

  /** Shows the innermost submodule that holds all these nodes. */
  private follow(ids: number[]): void {
    const owners = this.methods[this.current]?.owners ?? [];
    const rows = [...new Set(this.ids.nodesWith(ids).map((node) => owners[node] ?? 0))];
    let outer = rows.length ? Math.min(...rows) : -1;
    while (outer > 0 && !rows.every((row) => this.hierarchy.isWithin(row, outer))) outer -= 1;
    this.hierarchy.reveal(outer);
  }

  private selectSubmodule(row: number): void {
    const owners = row > 0 ? (this.methods[this.current]?.owners ?? []) : [];
    const nodes = [...owners.keys()].filter((id) => this.hierarchy.isWithin(owners[id], row));
    // The graph shows the first node's source, and a weight has no line in the submodule.
    const weights = new Set(this.methods[this.current]?.weights);
    nodes.sort((a, b) => Number(weights.has(a)) - Number(weights.has(b)));
    const ids = this.ids.of(nodes);
    this.graphs.get(this.current)?.view.setSelection(ids);
    this.host.select(ids);
  }
}
