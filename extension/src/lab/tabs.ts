/** Opens views as tabs beside their notebook, and brings them back with the layout. */
import type { ILayoutRestorer, JupyterFrontEnd } from "@jupyterlab/application";
import { WidgetTracker } from "@jupyterlab/apputils";
import type { INotebookTracker, NotebookPanel } from "@jupyterlab/notebook";
import { UUID } from "@lumino/coreutils";
import { BoxPanel, type Widget } from "@lumino/widgets";
import { jitvizIcon } from "./icon";
import { ObjectTab, type Subject } from "./object-tab";
import { OutputTab } from "./output-tab";
import type { Sources } from "./source";

const RESTORE = "jitviz:restore-tab";

/** An object of the kernel, or one of a cell's views. */
export type Target = (Subject & { label: string }) | { cell: string; index: number };

export class Tab extends BoxPanel {
  constructor(
    readonly notebook: NotebookPanel,
    readonly target: Target,
    content: Widget,
  ) {
    super();
    this.id = `jitviz-tab-${UUID.uuid4()}`;
    this.node.tabIndex = -1;
    this.title.icon = jitvizIcon;
    this.title.closable = true;
    content.addClass("jv-lab-tab");
    content.addClass("jv-fill");
    this.addWidget(content);
    const retitle = () => {
      this.title.label = content.title.label;
      this.title.caption = `${content.title.label}, in ${notebook.context.path}`;
    };
    content.title.changed.connect(retitle);
    retitle();
    notebook.disposed.connect(this.dispose, this);
  }

  get name(): string {
    return nameOf(this.notebook, this.target);
  }

  protected override onActivateRequest(): void {
    this.node.focus();
  }

  protected override onCloseRequest(): void {
    this.dispose();
  }
}

function nameOf(notebook: NotebookPanel, target: Target): string {
  const what = "cell" in target ? [target.cell, target.index] : [target.name ?? target.key];
  return JSON.stringify([notebook.context.path, ...what]);
}

export class Tabs {
  private tracker = new WidgetTracker<Tab>({ namespace: "jitviz-tab" });

  /** `area` is `right` in Notebook 7, whose main area holds one document. */
  constructor(
    private app: JupyterFrontEnd,
    private area: "main" | "right",
    private sources: Sources,
  ) {}

  open(notebook: NotebookPanel, target: Target): void {
    const name = nameOf(notebook, target);
    const tab = this.tracker.find((tab) => tab.name === name) ?? this.add(notebook, target);
    this.app.shell.activateById(tab.id);
  }

  restoreWith(restorer: ILayoutRestorer, notebooks: INotebookTracker): void {
    this.app.commands.addCommand(RESTORE, {
      execute: ({ path, target }) => {
        const notebook = notebooks.find(({ context }) => context.path === path);
        if (!notebook) throw new Error(`${String(path)} is no longer open`);
        this.add(notebook, target as unknown as Target);
      },
    });
    void restorer.restore(this.tracker, {
      command: RESTORE,
      args: ({ notebook, target }) => ({ path: notebook.context.path, target: { ...target } }),
      name: (tab) => tab.name,
      when: notebooks.restored,
    });
  }

  private add(notebook: NotebookPanel, target: Target): Tab {
    const tab = new Tab(notebook, target, this.contentFor(notebook, target));
    // The first goes beside the notebook, and later ones join it.
    const sibling = this.tracker.filter((other) => other.notebook === notebook).at(-1);
    const place = sibling
      ? { ref: sibling.id, mode: "tab-after" as const }
      : { ref: notebook.id, mode: "split-right" as const };
    void this.tracker.add(tab);
    notebook.context.pathChanged.connect(() => void this.tracker.save(tab), tab);
    this.app.shell.add(tab, this.area, { ...place, activate: false });
    return tab;
  }

  private contentFor(notebook: NotebookPanel, target: Target): Widget {
    if ("cell" in target) return new OutputTab(notebook, target.cell, target.index);
    const { label, ...subject } = target;
    const content = new ObjectTab(notebook, subject, (place) => this.sources.open(place, notebook));
    content.title.label = label;
    return content;
  }
}
