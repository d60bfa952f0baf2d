/** The parts of an anywidget model that jitviz uses. */
import type { Stored } from "./stored";

interface Traits {
  selection: number[];
  _id: string;
  _kind: string;
  _stored: Stored | null;
  _bundle: { model: string; digest: string };
}

export type Message =
  | { type: "update"; sequence: number; fresh: boolean }
  | { type: "reply"; id: string; error?: string };

/** Each message's data is JSON in its one buffer, which spares Jupyter from walking it. */
export type Listener = (message: Message, buffers: DataView[]) => void;

export interface Model {
  get<Name extends keyof Traits>(name: Name): Traits[Name];
  set(name: "selection", value: number[]): void;
  save_changes(): void;
  send(content: object): void;
  on(event: string, listener: Listener): void;
  widget_manager: { get_model(id: string): Promise<ManagedModel> };
}

/** A model as its manager holds it. Only those of ipywidgets have `comm_live`. */
interface ManagedModel {
  get(name: "code"): string;
  comm_live?: boolean;
}

/** True in an exported page, and for a widget that was restored from a notebook's file. */
export async function hasNoKernel(model: Model): Promise<boolean> {
  if ("__MARIMO_STATIC__" in globalThis) return true;
  const id = model.get("_id");
  return !!id && (await model.widget_manager.get_model(id)).comm_live === false;
}
