/** The view of a run's memory: its plot, what is alive at a moment, and what would help. */
import { addStyle, fill, h } from "../base/dom";
import { formatBytes, formatInteger } from "../base/format";
import type { Host, View } from "../base/view";
import { GraphPane } from "../graph/pane";
import traceCss from "../trace/trace.css";
import { AliveList, type Target } from "./alive";
import { type MemoryData, Timeline } from "./data";
import css from "./memory.css";
import { Places } from "./places";
import { Plot } from "./plot";

type Tab = "Advice" | Target;

export class MemoryView implements View<MemoryData> {
  private toolbar = h("div.jv-toolbar");
  private chooser = h("select.jv-field", { "aria-label": "Device", title: "Device" });
  private notice = h("div.jv-notice.jv-bad", { role: "alert", hidden: true });
  private plot = new Plot((node) => this.showMoment(node));
  private legend = h("div.jv-memory-legend");
  private heading = h("div.jv-memory-moment");
  private left = h("div.jv-memory-left");
  private tabs = new Map<Tab, HTMLElement>();
  private panels: Record<Tab, HTMLElement> = {
    Advice: h("div.jv-memory-advice"),
    Graph: h("div.jv-memory-graph"),
    Source: h("div.jv-memory-source", h("p.jv-muted", "Choose a buffer to see its line.")),
  };
  private element: HTMLElement;

  private data?: MemoryData;
  private timeline?: Timeline;
  private places?: Places;
  private list?: AliveList;
  /** It is laid out only once its tab is opened. */
  private pane?: GraphPane;
  private selection: number[] = [];
  private moment = 0;
  private tab: Tab = "Advice";

  constructor(
    root: HTMLElement,
    private host: Host,
  ) {
    addStyle(traceCss);
    addStyle(css);
    for (const tab of ["Advice", "Graph", "Source"] as const) {
      this.tabs.set(tab, h("button", { role: "tab", onclick: () => this.showTab(tab) }, tab));
    }
    const tabs = h("div.jv-tabs", { role: "tablist" }, [...this.tabs.values()]);
    const right = h("div.jv-memory-right", tabs, Object.values(this.panels));
    this.element = h(
      "div.jv-memory",
      this.toolbar,
      this.notice,
      h("div.jv-memory-top", this.plot.element, this.legend),
      h("div.jv-memory-bottom", this.left, right),
    );
    this.chooser.onchange = () => this.showDevice();
    root.append(this.element);
  }

  update(data: MemoryData): void {
    const isSameRun = this.data?.name === data.name && this.data.nodes === data.nodes;
    const device = isSameRun ? this.chooser.value : "";
    this.data = data;
    this.element.classList.toggle("jv-empty", !data.devices.length);
    if (!data.devices.length) {
      fill(this.toolbar, h("span.jv-title", `Memory of ${data.name}: the run had no buffers`));
      return;
    }
    this.places = new Places(data, this.host);
    this.list = new AliveList(data, this.places, (...picked) => this.pick(...picked));
    fill(this.left, this.heading, this.list.element);
    fill(
      this.chooser,
      data.devices.map(({ name }) => h("option", { selected: name === device }, name)),
    );
    if (data.graph) this.pane?.update(data.graph, true);
    this.showDevice(isSameRun ? this.moment : undefined);
    this.showTab(this.tab === "Graph" && !data.graph ? "Advice" : this.tab);
  }

  setSelection(ids: number[]): void {
    if (ids.join() === this.selection.join()) return;
    this.select(ids);
    this.pane?.select(ids);
    if (ids.length) this.follow(ids[0]);
  }

  dispose(): void {
    this.pane?.dispose();
    this.element.remove();
  }

  private showDevice(moment?: number): void {
    const { data, chooser } = this;
    if (!data) return;
    const device = data.devices[chooser.selectedIndex];
    this.timeline = new Timeline(data, chooser.selectedIndex);
    fill(
      this.toolbar,
      h("span.jv-title", `Memory of ${data.name}`),
      h(
        "span.jv-muted.jv-clip",
        `peak ${formatBytes(device.peak)}, on top of ${formatBytes(device.resident)} resident`,
      ),
      h("span.jv-spacer"),
      data.devices.length > 1 ? chooser : h("span.jv-badge", device.name),
      h("button.jv-button", { onclick: () => this.showMoment(device.peakNode) }, "Go to peak"),
    );
    this.notice.hidden = !device.failure;
    fill(this.notice, device.failure);
    const kept = `The notebook keeps only the fullest moments of ${formatInteger(data.nodes)} nodes.`;
    fill(
      this.panels.Advice,
      device.advice.map(([text, node, place]) =>
        h("button.jv-advice", { onclick: () => this.pick([node], place, "Source") }, text),
      ),
      !device.advice.length &&
        h("p", "At the peak, little is held after its last use or saved for backward."),
      [...device.limits, ...(data.moments ? [kept] : [])].map((text) => h("p.jv-muted", text)),
    );
    this.plot.draw(this.timeline, device);
    this.showMoment(moment ?? device.peakNode);
  }

  private showMoment(node: number): void {
    const { data, timeline } = this;
    if (!data || !timeline) return;
    this.moment = node;
    this.plot.show(node);
    const rows = data.roles.map(
      (name, role) =>
        timeline.roles.has(role) &&
        h(
          "div",
          h(`span.jv-memory-swatch.jv-role-${role}`),
          h("span.jv-clip", name),
          h("span.jv-alive-bytes", formatBytes(timeline.byRole[role][node])),
        ),
    );
    fill(this.legend, rows.reverse());
    const isPeak = node === data.devices[this.chooser.selectedIndex].peakNode;
    const name = `node ${formatInteger(node)}`;
    const onclick = () => this.pick([node], null, "Graph");
    fill(
      this.heading,
      h("strong", `${formatBytes(timeline.total[node])} alive`),
      h("span.jv-muted", isPeak ? "at the peak," : "at"),
      data.graph ? h("button.jv-link", { onclick }, name) : h("span.jv-muted", name),
    );
    this.list?.show(timeline.aliveAt(node), node);
  }

  private pick(nodes: number[], place: number | null, target: Target): void {
    if (place !== null) fill(this.panels.Source, this.places?.source(place));
    this.select(nodes);
    this.showTab(target);
    if (target === "Graph") this.pane?.select(nodes);
    this.host.select(nodes);
  }

  private select(nodes: number[]): void {
    this.selection = nodes;
    this.list?.select(nodes);
  }

  /** Goes to the moment of a node that was selected in the graph, or elsewhere. */
  private follow(node: number): void {
    const { timeline } = this;
    if (!timeline) return;
    this.showMoment(timeline.step(node, 0));
    const made = timeline.buffers.find((buffer) => buffer.node === node);
    if (made) fill(this.panels.Source, this.places?.source(made.place));
  }

  private showTab(tab: Tab): void {
    const isNew = tab !== this.tab;
    this.tab = tab;
    for (const [name, button] of this.tabs) {
      button.ariaSelected = String(name === tab);
      button.hidden = name === "Graph" && !this.data?.graph;
      this.panels[name].hidden = name !== tab;
    }
    if (tab !== "Graph" || !this.data?.graph) return;
    if (!this.pane) {
      this.pane = new GraphPane({ onSelect: (ids) => this.onGraphSelect(ids) });
      this.panels.Graph.append(this.pane.element);
      this.pane.update(this.data.graph, true);
    }
    if (isNew) this.pane.select(this.selection);
  }

  private onGraphSelect(ids: number[]): void {
    this.select(ids);
    if (ids.length) this.follow(ids[ids.length - 1]);
    this.host.select(ids);
  }
}
