/** The graph of a watch's newest step, which takes the trie's place while it is open. */
import { h } from "../base/dom";
import type { Host } from "../base/view";
import type { TraceData } from "../trace/run";
import { TraceView } from "../trace/view";

export class StepGraph {
  readonly element = h("div.jv-trie-graph", { hidden: true });
  private view: TraceView | null = null;

  constructor(
    private host: Host,
    private onToggle: () => void,
  ) {}

  get isOpen(): boolean {
    return this.view !== null;
  }

  async open(): Promise<void> {
    const { openSource } = this.host;
    const request = this.host.request?.bind(this.host);
    if (!request) return;
    const data = await request<TraceData>("graph");
    this.view?.dispose();
    this.element.hidden = false;
    const view = (this.view = new TraceView(this.element, {
      select() {},
      request: (name, args = {}) => request("in_graph", { name, args }),
      openSource,
    }));
    const back = h("button.jv-button", { onclick: () => this.close() }, "‹ Watch");
    view.pane.breadcrumbs.element.before(back);
    this.onToggle();
    view.update(data, true);
  }

  close(): void {
    if (!this.view) return;
    this.dispose();
    this.element.hidden = true;
    this.onToggle();
  }

  disconnect(): void {
    this.view?.disconnect();
  }

  dispose(): void {
    this.view?.dispose();
    this.view = null;
  }
}
