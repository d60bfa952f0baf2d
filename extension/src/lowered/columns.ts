/** The source and the two graphs. A narrow view has room for only one, and a switch. */
import { h } from "../base/dom";

export class Columns {
  private buttons: HTMLButtonElement[];
  readonly element: HTMLElement;

  constructor(private columns: [label: string, column: HTMLElement][]) {
    this.buttons = columns.map(([label], at) =>
      h("button", { onclick: () => this.choose(at) }, label),
    );
    const elements = columns.map(([, column]) => column);
    this.element = h("div.jv-columns", elements, h("div.jv-segments", this.buttons));
  }

  /** Call it once the columns that have nothing to show are hidden. */
  load(): void {
    this.buttons.forEach((button, at) => (button.hidden = this.columns[at][1].hidden));
    const chosen = this.buttons.findIndex(
      ({ ariaPressed, hidden }) => ariaPressed === "true" && !hidden,
    );
    this.choose(chosen >= 0 ? chosen : this.buttons.findIndex(({ hidden }) => !hidden));
  }

  private choose(chosen: number): void {
    this.columns.forEach(([, column], at) => {
      column.classList.toggle("jv-chosen", at === chosen);
      this.buttons[at].ariaPressed = String(at === chosen);
    });
  }
}
