/** Keeps the data and picture in a notebook's outputs as new as the views on screen. */
import type { ICodeCellModel } from "@jupyterlab/cells";
import type { NotebookPanel } from "@jupyterlab/notebook";
import type { IOutputModel } from "@jupyterlab/rendermime";
import type { KernelMessage } from "@jupyterlab/services";
import { Signal } from "@lumino/signaling";
import { type Stored, STORED_MIME } from "../hosts/stored";
import { Link } from "./link";
import { widgetIdOf } from "./output";

/** Packing a view costs the kernel time, so a running cell is seldom asked. */
const IDLE_MS = 400;
const BUSY_MS = 30_000;
/** An op that holds Python's interpreter lock must not hold up a save. */
const SAVE_WAIT_MS = 5_000;
const ENDING_LENGTH = 24;

/** From `jitviz.views.lab.kernel`: MIME bundles, by their widgets' model ids. */
type Bundles = Record<string, IOutputModel["data"]>;

const outputsOf = ({ outputs }: ICodeCellModel) =>
  Array.from({ length: outputs.length }, (_, index) => outputs.get(index));

const storedOf = (data: IOutputModel["data"]) =>
  String((data[STORED_MIME] as Partial<Stored> | undefined)?.data ?? "");

export class OutputRefresher {
  isDisposed = false;
  private link: Link;
  private timer: number | undefined;
  /** When the oldest change came that the outputs may lack. */
  private staleSince: number | null = null;
  private isNewPage = true;

  constructor(private notebook: NotebookPanel) {
    const { context, sessionContext } = notebook;
    this.link = Link.of(notebook);
    this.link.changed.connect(this.schedule, this);
    sessionContext.iopubMessage.connect(this.onMessage, this);
    sessionContext.connectionStatusChanged.connect(this.markStale, this);
    // JupyterLab has no signal before a save that it would wait for.
    const save = context.save.bind(context);
    const saveAs = context.saveAs.bind(context);
    context.save = () => this.beforeSave().then(save);
    context.saveAs = () => this.beforeSave().then(saveAs);
  }

  dispose(): void {
    this.isDisposed = true;
    clearTimeout(this.timer);
    Signal.clearData(this);
  }

  private get cells(): ICodeCellModel[] {
    const cells = [...(this.notebook.model?.cells ?? [])];
    return cells.filter((cell): cell is ICodeCellModel => cell.type === "code");
  }

  private get widgetOutputs(): IOutputModel[] {
    return this.cells.flatMap(outputsOf).filter(widgetIdOf);
  }

  private onMessage(_: unknown, { header, content }: KernelMessage.IMessage): void {
    if (header.msg_type !== "comm_msg") return;
    const { data } = content as { data?: { content?: { type?: string; fresh?: boolean } } };
    if (data?.content?.type !== "update") return;
    this.markStale();
    if (data.content.fresh) this.greet().catch(() => {}); // the next refresh reports a failure
  }

  /** A kernel that knows it will be asked before each save lets a cell end before its picture. */
  private async greet(): Promise<void> {
    if ((await this.link.presence()) === "present")
      await this.link.look("outputs", { endings: [] });
  }

  private markStale(): void {
    this.staleSince ??= performance.now();
    this.schedule();
  }

  private schedule(): void {
    clearTimeout(this.timer);
    if (this.staleSince === null) return;
    const left = Math.max(this.staleSince + BUSY_MS - performance.now(), 0);
    const delay = this.link.busy && !this.isNewPage ? left : Math.min(left, IDLE_MS);
    this.timer = setTimeout(() => void this.refresh(), delay);
  }

  private async beforeSave(): Promise<void> {
    if (!this.widgetOutputs.length) return;
    const patience = new Promise((resolve) => setTimeout(resolve, SAVE_WAIT_MS));
    await Promise.race([this.refresh(), patience]);
  }

  /** If the kernel does not answer, the outputs keep what they have. */
  private async refresh(): Promise<void> {
    this.staleSince = null;
    try {
      await this.notebook.context.ready;
      const presence = await this.link.presence();
      const { isNewPage } = this;
      this.isNewPage &&= presence === "no kernel";
      if (presence !== "present") return;
      if (isNewPage) await this.restoreRunningCell();
      await this.rewriteOutputs();
    } catch (error) {
      console.warn("jitviz could not refresh the notebook's saved views:", error);
    }
  }

  private async rewriteOutputs(): Promise<void> {
    const endings = this.widgetOutputs.map((output) => [
      widgetIdOf(output),
      storedOf(output.data).slice(-ENDING_LENGTH),
    ]);
    const changed = await this.link.look<Bundles>("outputs", { endings });
    for (const output of this.widgetOutputs) {
      const data = changed[widgetIdOf(output) ?? ""];
      if (data && JSON.stringify(data) !== JSON.stringify(output.data)) output.setData({ data });
    }
  }

  private async restoreRunningCell(): Promise<void> {
    const running = await this.link.look<{ cell: string | null; outputs: Bundles }>("running");
    const cell = this.cells.find(({ id }) => id === running.cell);
    const ids = Object.keys(running.outputs);
    if (!cell || !ids.length) return;
    if (outputsOf(cell).some((output) => ids.includes(widgetIdOf(output) ?? ""))) return;
    cell.outputs.clear(); // they are those of an earlier run
    cell.trusted = true;
    for (const data of Object.values(running.outputs)) {
      cell.outputs.add({ output_type: "display_data", data: data as never, metadata: {} });
    }
  }
}
