/** The palette's commands. */
import type { JupyterFrontEnd } from "@jupyterlab/application";
import {
  type ICommandPalette,
  InputDialog,
  Notification,
  showErrorMessage,
} from "@jupyterlab/apputils";
import type { INotebookTracker } from "@jupyterlab/notebook";
import type { ServerConnection } from "@jupyterlab/services";
import { Link } from "./link";
import { viewsOf } from "./output-tab";
import type { SidePanel } from "./panel";
import type { Listing, Row } from "./rows";
import type { Tabs, Target } from "./tabs";
import { FACTORY } from "./viewer";

const NO_SUCH_FILE = "There is no such file. A path starts at the file browser's root.";

export function targetOf({ name, key, title }: Row): Target {
  return { name, key, label: name ?? title };
}

export function addCommands(
  app: JupyterFrontEnd,
  palette: ICommandPalette | null,
  notebooks: INotebookTracker,
  panel: SidePanel,
  tabs: Tabs,
): void {
  const add = (name: string, label: string, execute: () => unknown, isEnabled = () => true) => {
    const command = `jitviz:${name}`;
    app.commands.addCommand(command, { label, execute, isEnabled });
    palette?.addItem({ command, category: "jitviz" });
  };

  add("show-panel", "Show the jitviz Panel", () => app.shell.activateById(panel.id));

  const openCellView = () => {
    const { currentWidget, activeCell } = notebooks;
    if (!currentWidget || !activeCell) return;
    tabs.open(currentWidget, { cell: activeCell.model.id, index: 0 });
  };
  const hasView = () => viewsOf(notebooks.activeCell?.model).length > 0;
  add("open-cell-view", "Open the Cell's jitviz View as a Tab", openCellView, hasView);

  const openLastTrace = async () => {
    const notebook = notebooks.currentWidget;
    if (!notebook) return;
    const link = Link.of(notebook);
    const present = (await link.presence()) === "present";
    const rows = present ? (await link.look<Listing>("list")).rows : [];
    const numberOf = ({ key }: Row) => Number(key.split("-")[1]);
    const traces = rows.filter(({ kind }) => kind === "Trace");
    const [newest] = traces.sort((a, b) => numberOf(b) - numberOf(a));
    if (newest) tabs.open(notebook, targetOf(newest));
    else Notification.info("This notebook's kernel has no trace.", { autoClose: 5000 });
  };
  const hasNotebook = () => !!notebooks.currentWidget;
  add("open-last-trace", "Open the Newest jitviz Trace as a Tab", openLastTrace, hasNotebook);

  add("open-file", "Open a Trace or ONNX File in jitviz…", async () => {
    const { value } = await InputDialog.getText({
      title: "Open in jitviz",
      label: "Path, from the file browser's root",
      placeholder: "models/model.onnx",
      okLabel: "Open",
    });
    const path = value?.trim();
    if (!path) return;
    try {
      const { type } = await app.serviceManager.contents.get(path, { content: false });
      if (type === "directory") throw new Error("It is a folder.");
      await app.commands.execute("docmanager:open", { path, factory: FACTORY });
    } catch (error) {
      const isMissing = (error as ServerConnection.ResponseError).response?.status === 404;
      const cause = isMissing ? NO_SUCH_FILE : (error as Error).message;
      await showErrorMessage("Open in jitviz", `Cannot open ${path}. ${cause}`);
    }
  });
}
