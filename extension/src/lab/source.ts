/** "Go to source": moves to a cell's line, or opens a file at one. */
import type { JupyterFrontEnd } from "@jupyterlab/application";
import { type MainAreaWidget, Notification } from "@jupyterlab/apputils";
import type { CodeEditor } from "@jupyterlab/codeeditor";
import type { IDocumentWidget } from "@jupyterlab/docregistry";
import { type INotebookTracker, NotebookActions, type NotebookPanel } from "@jupyterlab/notebook";
import type { Widget } from "@lumino/widgets";
import type { SourcePlace } from "../base/view";
import { type CellLine, Cells } from "./cells";
import { Link } from "./link";
import { askServer } from "./server";

type HasEditor = Widget & { editor: CodeEditor.IEditor };

/** CodeMirror's takes options that JupyterLab's interface does not list. */
interface Editor extends CodeEditor.IEditor {
  revealPosition(position: CodeEditor.IPosition, options?: ScrollIntoViewOptions): void;
}

const warn = (text: string) => Notification.warning(text, { autoClose: 8000 });

function selectLine(editor: Editor, wanted: number, block: "center" | "nearest"): void {
  const line = Math.min(Math.max(wanted, 0), editor.lineCount - 1);
  const text = editor.getLine(line) ?? "";
  const start = { line, column: text.length - text.trimStart().length };
  editor.focus();
  editor.setSelection({ start, end: { line, column: text.length } });
  editor.revealPosition(start, { block });
}

export class Sources {
  private cells = new Cells();
  /** The open read-only copies, by their text. */
  private copies = new Map<string, HasEditor>();

  constructor(
    private app: JupyterFrontEnd,
    private notebooks: INotebookTracker,
  ) {
    NotebookActions.executionScheduled.connect((_, { cell }) => this.cells.noteRun(cell));
  }

  open(place: SourcePlace, notebook: NotebookPanel | null): void {
    const checked = { path: `${place.path}`, title: `${place.title}`, line: Number(place.line) };
    this.find(checked, notebook).catch((error: Error) => warn(error.message));
  }

  private async find(place: SourcePlace, notebook: NotebookPanel | null): Promise<void> {
    const isCell = place.title.startsWith("Cell In[");
    if (await (isCell ? this.showCell(place, notebook) : this.showFile(place))) return;
    if (notebook && (await this.showCopy(place, Link.of(notebook)))) return;
    warn(
      isCell
        ? `${place.title} is in no open notebook.`
        : `${place.title} is not among this server's files: ${place.path}`,
    );
  }

  /** A trace that was saved to a file may come from any notebook, so all are searched. */
  private async showCell(place: SourcePlace, own: NotebookPanel | null): Promise<boolean> {
    for (const notebook of [own ?? [], this.notebooks.filter((other) => other !== own)].flat()) {
      const found = this.cells.find(notebook.content, place);
      if (!found) continue;
      await this.moveTo(notebook, found);
      return true;
    }
    const guess = own && this.cells.guess(own.content, place);
    if (!guess) return false;
    await this.moveTo(own, guess);
    warn(`This cell ran as ${place.title}, but its text may have changed since.`);
    return true;
  }

  private async moveTo(notebook: NotebookPanel, { cell, line }: CellLine): Promise<void> {
    const { content } = notebook;
    this.app.shell.activateById(notebook.id);
    content.deselectAll();
    content.activeCellIndex = content.widgets.indexOf(cell);
    cell.inputHidden = false;
    await content.scrollToCell(cell, "auto").catch(() => null);
    await cell.ready;
    content.mode = "edit";
    if (cell.editor) selectLine(cell.editor, line, "nearest");
  }

  private async showFile(place: SourcePlace): Promise<boolean> {
    const { serviceManager, commands } = this.app;
    const settings = serviceManager.serverSettings;
    const { path } = await askServer<{ path: string | null }>(settings, "locate", place.path);
    if (!path) return false;
    // Always as text: the path may come from an untrusted notebook.
    const opened: IDocumentWidget<HasEditor> | undefined = await commands.execute(
      "docmanager:open",
      { path, factory: "Editor" },
    );
    await opened?.revealed;
    if (opened) selectLine(opened.content.editor, place.line - 1, "center");
    return true;
  }

  /** A package's file or a deleted cell, read-only, as the kernel has it. */
  private async showCopy(place: SourcePlace, link: Link): Promise<boolean> {
    if ((await link.presence()) !== "present") return false;
    const content = await link.look<string>("source", { path: place.path });
    if (!content) return false;
    let copy = this.copies.get(content);
    if (!copy) {
      const label = place.title.split("/").at(-1);
      const args = { content, label, mimeType: "text/x-python", extension: "py" };
      copy = (await this.app.commands.execute("code-viewer:open", args)) as HasEditor;
      copy.addClass("jv-lab-copy");
      this.copies.set(content, copy);
      copy.disposed.connect(() => this.copies.delete(content));
    }
    const tab = copy.parent as MainAreaWidget;
    this.app.shell.activateById(tab.id);
    await tab.revealed;
    await new Promise(requestAnimationFrame); // until the tab has its size, no line has a place
    selectLine(copy.editor, place.line - 1, "center");
    return true;
  }
}
