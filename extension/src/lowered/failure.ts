/** Why a request failed, and on which line. The whole error is folded below. */
import { fill, h } from "../base/dom";

export class Failure {
  readonly element = h("div.jv-notice.jv-bad.jv-failure", { role: "alert", hidden: true });

  show(message: string): void {
    const [first, ...rest] = message.trim().split("\n");
    const blamed = rest.find((line) => line.endsWith("<--- HERE"));
    const gist = [first, blamed && h("div.jv-mono", blamed.trim())];
    const whole = h("details", h("summary", gist), h("div.jv-mono", rest.join("\n").trim()));
    const dismiss = h("button.jv-link", { onclick: () => this.hide() }, "Dismiss");
    fill(this.element, rest.length ? whole : h("span", first), dismiss);
    this.element.hidden = false;
  }

  hide(): void {
    this.element.hidden = true;
  }
}
