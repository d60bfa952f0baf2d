/** Shows a view from data that anyone may have written: a notebook's output, or a file. */
import { h } from "../base/dom";
import type { Host, View } from "../base/view";
import { type Stored, unpack, STORED_VERSION } from "../hosts/stored";
import { mount } from "../mount";

const DATA = {};

/**
 * `h` takes a plain object for attributes. Where a view expects text and finds an object, that
 * must not become an event handler, so no object of the data stays plain.
 */
function disarm(data: unknown): unknown {
  const pending = [data];
  while (pending.length) {
    const item = pending.pop();
    if (typeof item !== "object" || item === null) continue;
    if (!Array.isArray(item)) Object.setPrototypeOf(item, DATA);
    for (const inner of Object.values(item)) if (typeof inner === "object") pending.push(inner);
  }
  return data;
}

export function notice(text: string, tone = ""): HTMLElement {
  return h("div.jv-root.jv-lab-notice", h("div.jv-notice", { class: tone, role: "alert" }, text));
}

/** Holds one saved view, or a notice in its place. The last call wins. */
export class SavedView {
  readonly element = h("div.jv-lab-holder");
  private view: View | null = null;
  private turn = 0;

  constructor(private openSource: Host["openSource"]) {}

  async show(source: Stored | Promise<Stored>): Promise<void> {
    const turn = ++this.turn;
    try {
      const stored = await source;
      const data = await unpack(stored).catch((error: Error) => {
        throw stored?.version > STORED_VERSION ? error : new Error("its saved data is damaged");
      });
      if (turn !== this.turn) return;
      this.clear();
      const host = { select() {}, openSource: this.openSource };
      this.view = mount(String(stored.kind), this.element, host);
      this.view.update(disarm(data), true);
      this.view.disconnect?.();
    } catch (error) {
      if (turn !== this.turn) return;
      this.tell(`jitviz cannot show this: ${(error as Error).message}`, "jv-bad");
    }
  }

  tell(text: string, tone = ""): void {
    this.clear();
    this.element.append(notice(text, tone));
  }

  clear(): void {
    this.turn += 1;
    this.view?.dispose();
    this.view = null;
    this.element.replaceChildren();
  }
}
