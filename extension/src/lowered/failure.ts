/** Why a request failed, in one line that opens to the whole error. */
import { fill, h } from "../base/dom";

export class Failure {
  readonly element = h("div.jv-notice.jv-bad.jv-failure", { role: "alert", hidden: true });

  /** The panes below show the line of a kernel that failed, so its traceback starts folded. */
  show(message: string): void {
    const [first, ...rest] = message.trim().split("\n");
    const whole = h("details", h("summary", first), h("pre.jv-mono", rest.join("\n").trim()));
    const dismiss = h("button.jv-link", { onclick: () => this.hide() }, "Dismiss");
    fill(this.element, rest.length ? whole : h("span", first), dismiss);
    this.element.hidden = false;
  }

  hide(): void {
    this.element.hidden = true;
  }
}
