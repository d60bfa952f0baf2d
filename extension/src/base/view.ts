/** The contract between a view and whatever hosts it: a widget, JupyterLab or an offline page. */

export interface SourcePlace {
  /** The file's path, or the kernel's name for a cell. */
  path: string;
  /** What people call it: `train.py`, `Cell In[7]`. */
  title: string;
  line: number;
}

/** What a host offers. A view must be useful with `select` alone. */
export interface Host {
  /** Reports a selection that the user made in the view. */
  select(ids: number[]): void;
  /** Calls the feed's `on_<name>` in the kernel. A widget's requests wait for a running cell. */
  request?<Reply>(name: string, args?: Record<string, unknown>): Promise<Reply>;
  /** Makes a request of `jitviz.views.lab.kernel` that is answered while a cell runs. */
  requestNow?(name: string, args: Record<string, unknown>): Promise<unknown>;
  openSource?(place: SourcePlace): void;
}

export interface View<Data = unknown> {
  /** Takes what the feed read: everything if `fresh`, else what changed since the last call. */
  update(data: Data, fresh: boolean): void;
  /** Takes a selection made elsewhere. Must not report it back. */
  setSelection(ids: number[]): void;
  /** The kernel is gone: no more updates will come, and requests will fail. */
  disconnect?(): void;
  dispose(): void;
}

export type ViewFactory = (element: HTMLElement, host: Host) => View<never>;
