/** The parts of an anywidget model that jitviz uses. */
import type { Stored } from "./stored";

interface Traits {
  selection: number[];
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
  widget_manager: { get_model(id: string): Promise<{ get(name: "code"): string }> };
}
