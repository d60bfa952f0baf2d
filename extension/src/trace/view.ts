/** The view of a trace: its graph, with search, colouring, and panes for details and scopes. */
import { addStyle, h, iconButton } from "../base/dom";
import type { Host, View } from "../base/view";
import { LookMenu } from "../graph/look-menu";
import { AS_WRITTEN } from "../graph/outline";
import { type GraphUpdate, GraphPane } from "../graph/pane";
import { type Measure, MEASURES, painterFor } from "./colouring";
import { Details } from "./details";
import { failurePoint } from "./failure";
import { clockOf, type TraceData } from "./run";
import { Scopes } from "./scopes";
import { Search } from "./search";
import { Status } from "./status";
import css from "./trace.css";
import { Zeroing } from "./zeroing";

type Tab = "Scopes" | "Details";

const STAGES = { "Both passes": null, Forward: 0, Backward: 1 };

export class TraceView implements View<TraceData> {
  readonly pane = new GraphPane({
    look: AS_WRITTEN,
    onSelect: (ids) => this.onSelect(ids),
    onDraw: () => this.draw(),
  });
  private isPainted = false;
  private search = new Search(this.pane);
  private scopes = new Scopes(this.pane);
  private status: Status;
  private details: Details;
  private zeroing: Zeroing;
  private colour = h("select.jv-field", { "aria-label": "Colour by", title: "Colour by" });
  private stages = h("select.jv-field", { "aria-label": "Stage", title: "Stage", hidden: true });
  private tabs = new Map<Tab, HTMLElement>();
  private side = h("div.jv-side");
  private element: HTMLElement;

  private data: Omit<TraceData, "graph"> = { run: null, notices: [] };
  private tab: Tab = "Scopes";
  private connected = true;
  private openedAtFault = false;
  private inner: TraceView | null = null;

  constructor(
    private root: HTMLElement,
    private host: Host,
  ) {
    addStyle(css);
    this.status = new Status(this.pane, !!host.request, () => this.showReplay());
    this.zeroing = new Zeroing(this.pane, host, () => this.repaint());
    this.details = new Details(this.pane, host, this.zeroing, (graph) => this.openSubgraph(graph));
    for (const tab of ["Scopes", "Details"] as const) {
      this.tabs.set(tab, h("button", { role: "tab", onclick: () => this.showTab(tab) }, tab));
    }
    const tabs = h("div.jv-tabs", { role: "tablist" }, [...this.tabs.values()]);
    this.side.append(tabs, this.scopes.element, this.details.element);
    const body = h("div.jv-body", this.pane.element, this.side);
    this.element = h(
      "div.jv-trace",
      { tabindex: -1 },
      this.toolbar(),
      this.status.notices,
      this.zeroing.element,
      body,
      this.status.element,
    );
    this.element.onkeydown = (event) => {
      if (event.key !== "/" || event.target instanceof HTMLInputElement) return;
      event.preventDefault();
      this.search.input.focus();
    };
    root.append(this.element);
    this.showTab(this.tab);
  }

  update({ graph, ...data }: TraceData, fresh: boolean): void {
    this.data = data;
    // In a tab, another trace may take this one's place.
    if (fresh && !this.zeroing.element.hidden) this.zeroing.clear();
    this.pane.update(graph, fresh, !!data.run?.running && this.connected);
    if (data.run?.running) return;
    data.run?.times?.forEach((tenths, node) => (this.pane.graph.time[node] = tenths / 10));
    this.pane.flush();
    if (data.run?.nonfinite?.length) this.pane.markPath(data.run.nonfinite);
    this.repaint();
    // The host may yet hand over a selection, which goes before ours.
    queueMicrotask(() => this.openAtFault());
  }

  setSelection(ids: number[]): void {
    if (ids.length) this.showTab("Details");
    if (ids.length || this.pane.selection.length)
      this.pane.select(this.pane.graph.ids.nodesWith(ids));
  }

  disconnect(): void {
    this.connected = false;
    this.pane.element.classList.remove("jv-running");
    this.pane.flush();
    this.draw();
  }

  dispose(): void {
    this.inner?.dispose();
    this.pane.dispose();
    this.element.remove();
  }

  private toolbar(): HTMLElement {
    const { colour, stages, pane, root, side } = this;
    colour.append(...Object.entries(MEASURES).map(([value, name]) => h("option", { value }, name)));
    colour.onchange = () => {
      // A copy or cast may be the very thing that costs the most.
      if (["time", "memory"].includes(colour.value)) pane.setLook({ ...pane.look, plumbing: true });
      this.zeroing.clear();
    };
    stages.append(...Object.keys(STAGES).map((name) => h("option", name)));
    stages.onchange = () => pane.setStage(STAGES[stages.value as keyof typeof STAGES]);
    const toggleSide = () => {
      side.hidden = !side.hidden;
      this.draw();
    };
    const toggleFullScreen = () =>
      void (document.fullscreenElement ? document.exitFullscreen() : root.requestFullscreen());
    return h(
      "div.jv-toolbar",
      pane.breadcrumbs.element,
      h("span.jv-spacer"),
      this.search.element,
      stages,
      colour,
      new LookMenu(pane).element,
      iconButton("pane", "Show or hide the side pane", toggleSide),
      document.fullscreenEnabled && iconButton("expand", "Full screen", toggleFullScreen),
    );
  }

  private repaint(): void {
    const { pane, zeroing, data } = this;
    const patches = new Map(data.run?.patched?.map(([node]) => [node, "patched"]));
    if (zeroing.node !== null) patches.set(zeroing.node, "zeroed");
    const painter = zeroing.painter ?? painterFor(this.colour.value as Measure, pane, data.run);
    // A growing graph calls this at each update, mostly with nothing to paint or to wipe.
    const wasPainted = this.isPainted;
    this.isPainted = !!painter || patches.size > 0;
    if (wasPainted || this.isPainted) pane.paint(painter, patches);
  }

  private draw(): void {
    const { pane, data, connected } = this;
    const run = data.run;
    if (!pane.graph.scopeName.length) return;
    this.status.draw(data, connected);
    this.stages.hidden = !pane.graph.hasBackward;
    this.stages.selectedIndex = Object.values(STAGES).indexOf(pane.stage);
    const time = this.colour.options[Object.keys(MEASURES).indexOf("time")];
    time.textContent = clockOf(run).name;
    const magnitude = this.colour.options[Object.keys(MEASURES).indexOf("magnitude")];
    magnitude.disabled = !run?.stats;
    magnitude.title = run?.stats ? "" : "Trace with --stats or stats=True";
    if (!this.side.hidden && this.tab === "Scopes") this.scopes.draw(run, connected);
    if (!this.side.hidden && this.tab === "Details") this.details.draw(run, connected);
    this.search.refresh();
  }

  private showTab(tab: Tab): void {
    this.tab = tab;
    for (const [name, button] of this.tabs) button.ariaSelected = String(name === tab);
    this.scopes.element.hidden = tab !== "Scopes";
    this.details.element.hidden = tab !== "Details";
    this.draw();
  }

  private onSelect(ids: number[]): void {
    // A choice made among the scopes stays there.
    if (ids.length && !this.scopes.element.matches(":hover")) this.showTab("Details");
    this.host.select(this.pane.selectedIds);
  }

  private showReplay(): void {
    this.side.hidden = false;
    this.pane.choose(null);
    this.showTab("Details");
  }

  private openAtFault(): void {
    const { run } = this.data;
    const fault = run?.error ? failurePoint(this.pane.graph) : (run?.nonfinite?.slice(0, 1) ?? []);
    // No op is to blame for an interrupt, but the user wants to see how far the run got.
    const last = this.pane.graph.size - 1;
    if (!fault.length && last >= 0 && run?.error?.startsWith("KeyboardInterrupt")) fault.push(last);
    if (this.openedAtFault || !fault.length) return;
    this.openedAtFault = true;
    if (!this.pane.selection.length) this.pane.pick(fault);
  }

  /** A body that is not drawn in place numbers its nodes afresh, so it gets a view of its own. */
  private openSubgraph(graph: GraphUpdate): void {
    const inner = (this.inner = new TraceView(this.root, {
      select() {},
      openSource: this.host.openSource,
    }));
    const onclick = () => {
      inner.dispose();
      this.inner = null;
      this.element.hidden = false;
    };
    inner.pane.breadcrumbs.element.before(h("button.jv-button", { onclick }, "Back"));
    this.element.hidden = true;
    inner.update({ graph, run: null, notices: [] }, true);
  }
}
