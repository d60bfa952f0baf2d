/** The JupyterLab extension. */
import { ILayoutRestorer, type JupyterFrontEndPlugin, LabShell } from "@jupyterlab/application";
import { ICommandPalette, WidgetTracker } from "@jupyterlab/apputils";
import { INotebookTracker, type NotebookPanel } from "@jupyterlab/notebook";
import type { IRenderMime } from "@jupyterlab/rendermime";
import { Token } from "@lumino/coreutils";
import { addStyle } from "../base/dom";
import theme from "../base/theme.css";
import { addCommands, targetOf } from "./commands";
import css from "./lab.css";
import { Link } from "./link";
import { notebookAround, renderOutputsOf } from "./output";
import { viewsOf } from "./output-tab";
import { SidePanel } from "./panel";
import { OutputRefresher } from "./refresher";
import { Sources } from "./source";
import { Tab, Tabs } from "./tabs";
import { addViewer, FACTORY, type Viewer } from "./viewer";

const ISources = new Token<Sources>("jitviz:ISources");
const ITabs = new Token<Tabs>("jitviz:ITabs");

const sources: JupyterFrontEndPlugin<Sources> = {
  id: "jitviz:sources",
  description: "Goes from a view to its cell or file.",
  provides: ISources,
  requires: [INotebookTracker],
  activate(app, notebooks: INotebookTracker) {
    addStyle(theme);
    addStyle(css);
    const sources = new Sources(app, notebooks);
    globalThis.jitvizOpenSource = (place, from) => {
      const around = notebookAround(from) ?? notebooks.find(({ node }) => node.contains(from));
      sources.open(place, around ?? notebooks.currentWidget);
    };
    globalThis.jitvizRequestNow = async (name, args, from) => {
      const around = notebookAround(from) ?? notebooks.find(({ node }) => node.contains(from));
      if (!around) throw new Error("This view is in no notebook.");
      await Link.of(around).presence();
      return Link.of(around).look(name, args);
    };
    return sources;
  },
};

const tabs: JupyterFrontEndPlugin<Tabs> = {
  id: "jitviz:tabs",
  description: "Opens views as tabs beside their notebook.",
  provides: ITabs,
  requires: [ISources, INotebookTracker],
  optional: [ILayoutRestorer],
  activate(app, sources: Sources, notebooks: INotebookTracker, restorer: ILayoutRestorer | null) {
    const isLab = app.shell instanceof LabShell;
    const tabs = new Tabs(app, isLab ? "main" : "right", sources);
    if (restorer && isLab) tabs.restoreWith(restorer, notebooks);
    return tabs;
  },
};

const outputs: JupyterFrontEndPlugin<void> = {
  id: "jitviz:outputs",
  description: "Keeps views up to date in their outputs, and shows those with no kernel.",
  autoStart: true,
  requires: [ITabs],
  activate(app, tabs: Tabs) {
    const openTab = (notebook: NotebookPanel, output: IRenderMime.IMimeModel) => {
      for (const cell of notebook.model?.cells ?? []) {
        const index = viewsOf(cell).indexOf(output);
        if (index >= 0) tabs.open(notebook, { cell: cell.id, index });
      }
    };
    app.docRegistry.addWidgetExtension("Notebook", {
      createNew(notebook: NotebookPanel) {
        renderOutputsOf(notebook, (output) => openTab(notebook, output));
        return new OutputRefresher(notebook);
      },
    });
  },
};

const panel: JupyterFrontEndPlugin<void> = {
  id: "jitviz:panel",
  description: "Lists the traces, tries, modules and clusters of the active notebook's kernel.",
  autoStart: true,
  requires: [ITabs, INotebookTracker],
  optional: [ICommandPalette, ILayoutRestorer],
  activate(
    app,
    tabs: Tabs,
    notebooks: INotebookTracker,
    palette: ICommandPalette | null,
    restorer: ILayoutRestorer | null,
  ) {
    const panel = new SidePanel((notebook, row) => tabs.open(notebook, targetOf(row)));
    app.shell.add(panel, "left", { rank: 450 });
    restorer?.add(panel, panel.id);
    const follow = () => {
      const active = app.shell.currentWidget;
      panel.follow(active instanceof Tab ? active.notebook : notebooks.currentWidget);
    };
    notebooks.currentChanged.connect(follow);
    app.shell.currentChanged?.connect(follow);
    follow();
    addCommands(app, palette, notebooks, panel, tabs);
  },
};

const viewer: JupyterFrontEndPlugin<void> = {
  id: "jitviz:viewer",
  description: "Opens .jvt, .jvdebug and .onnx files.",
  autoStart: true,
  requires: [ISources],
  optional: [ILayoutRestorer],
  activate(app, sources: Sources, restorer: ILayoutRestorer | null) {
    const tracker = new WidgetTracker<Viewer>({ namespace: "jitviz-viewer" });
    addViewer(app, sources).widgetCreated.connect((_, viewer) => {
      void tracker.add(viewer);
      viewer.context.pathChanged.connect(() => void tracker.save(viewer));
    });
    void restorer?.restore(tracker, {
      command: "docmanager:open",
      args: ({ context }) => ({ path: context.path, factory: FACTORY }),
      name: ({ context }) => context.path,
    });
  },
};

export default [sources, tabs, outputs, panel, viewer];
