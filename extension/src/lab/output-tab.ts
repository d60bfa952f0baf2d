/** A tab that shows a cell's view, and the new one whenever the cell runs again. */
import type { ICellModel, ICodeCellModel } from "@jupyterlab/cells";
import type { NotebookPanel } from "@jupyterlab/notebook";
import type { IRenderMime } from "@jupyterlab/rendermime";
import { STORED_MIME } from "../hosts/stored";
import { OutputView } from "./output";
import { notice } from "./saved";

/** The outputs of a cell that are views. */
export function viewsOf(cell: ICellModel | undefined): IRenderMime.IMimeModel[] {
  if (cell?.type !== "code") return [];
  const { outputs } = cell as ICodeCellModel;
  return Array.from({ length: outputs.length }, (_, index) => outputs.get(index)).filter(
    (output) => STORED_MIME in output.data,
  );
}

export class OutputTab extends OutputView {
  private lack = notice("This cell shows no view. Run it to see one here.");

  constructor(
    private source: NotebookPanel,
    private cell: string,
    private index: number,
  ) {
    super(source);
    void source.context.ready.then(() => {
      if (this.isDisposed) return;
      source.model?.contentChanged.connect(this.refresh, this);
      this.refresh();
    });
  }

  private refresh(): void {
    const cell = [...(this.source.model?.cells ?? [])].find(({ id }) => id === this.cell);
    const model = viewsOf(cell).at(this.index);
    const count = (cell as ICodeCellModel | undefined)?.executionCount;
    this.title.label = count ? `View of [${count}]` : this.title.label || "View";
    // While the cell runs again, the old view stays.
    if (!model && !this.model) this.node.prepend(this.lack);
    if (!model) return;
    this.lack.remove();
    void this.renderModel(model);
  }
}
