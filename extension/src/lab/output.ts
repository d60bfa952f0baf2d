/** Renders an output: as its widget while the kernel has that, or else from what it stores. */
import type { NotebookPanel } from "@jupyterlab/notebook";
import type { IRenderMime } from "@jupyterlab/rendermime";
import { Panel, Widget } from "@lumino/widgets";
import { h } from "../base/dom";
import { type Stored, STORED_MIME } from "../hosts/stored";
import { SavedView } from "./saved";

const WIDGET_MIME = "application/vnd.jupyter.widget-view+json";
/** Ahead of the widgets' renderer, which has nothing to show once the kernel is gone. */
const RANK = -20;
/** After a page reload the widgets come back some time later, and no signal tells when. */
const RECHECK_MS = 500;

const notebooks = new WeakMap<Element, NotebookPanel>();

export function widgetIdOf(output: IRenderMime.IMimeModel): string | undefined {
  return (output.data[WIDGET_MIME] as { model_id?: string } | undefined)?.model_id;
}

export function notebookAround(element: Element): NotebookPanel | undefined {
  return notebooks.get(element.closest(".jv-lab-output") ?? element);
}

export class OutputView extends Panel implements IRenderMime.IRenderer {
  model: IRenderMime.IMimeModel | null = null;
  private saved = new SavedView((place) => globalThis.jitvizOpenSource?.(place, this.node));
  private savedHolder = new Widget({ node: this.saved.element });
  private caption = h("span");
  private live: { id: string; renderer: IRenderMime.IRenderer } | null = null;
  private shown: unknown = null;
  private timer: number | undefined;

  constructor(
    private notebook: NotebookPanel,
    openTab?: (model: IRenderMime.IMimeModel) => void,
  ) {
    super();
    this.addClass("jv-lab-output");
    notebooks.set(this.node, notebook);
    this.addWidget(this.savedHolder);
    if (!openTab) return;
    const button = h("button", { onclick: () => this.model && openTab(this.model) }, "Open as tab");
    this.addWidget(new Widget({ node: h("div.jv-lab-footer", this.caption, button) }));
  }

  async renderModel(model: IRenderMime.IMimeModel): Promise<void> {
    clearTimeout(this.timer);
    this.model = model;
    const id = model.trusted ? widgetIdOf(model) : undefined;
    if (id && id === this.live?.id) return;
    const kernel = this.notebook.sessionContext.session?.kernel;
    if (id && kernel?.hasComm(id)) return this.showWidget(id, model);
    // A page that was reloaded hears nothing of the kernel's state until the cell has ended.
    const advice =
      id && kernel?.status === "unknown"
        ? "The kernel has yet to answer: a cell may still be running."
        : "Run the cell for a live view.";
    this.caption.textContent = `As saved in the notebook. ${advice}`;
    if (id) this.timer = setTimeout(() => void this.renderModel(model), RECHECK_MS);
    const stored = model.data[STORED_MIME] as unknown as Stored;
    if (this.shown === (stored?.data ?? "")) return;
    this.dropWidget();
    this.shown = stored?.data ?? "";
    this.savedHolder.show();
    return this.saved.show(stored);
  }

  override dispose(): void {
    clearTimeout(this.timer);
    this.saved.clear();
    super.dispose();
  }

  private showWidget(id: string, model: IRenderMime.IMimeModel): Promise<void> {
    this.dropWidget();
    this.saved.clear();
    this.savedHolder.hide();
    this.shown = null;
    this.caption.textContent = "";
    this.live = { id, renderer: this.notebook.content.rendermime.createRenderer(WIDGET_MIME) };
    this.insertWidget(0, this.live.renderer);
    return this.live.renderer.renderModel(model);
  }

  private dropWidget(): void {
    this.live?.renderer.dispose();
    this.live = null;
  }
}

export function renderOutputsOf(
  notebook: NotebookPanel,
  openTab: (model: IRenderMime.IMimeModel) => void,
): void {
  const createRenderer = () => new OutputView(notebook, openTab);
  // Safe, so that an untrusted notebook shows it too: the data is drawn, and never run.
  const factory = { safe: true, mimeTypes: [STORED_MIME], createRenderer };
  notebook.content.rendermime.addFactory(factory, RANK);
}
