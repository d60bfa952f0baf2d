/** A section of the Details pane that asks the kernel about one node. The last request wins. */
import { fill, h } from "../base/dom";
import { LastRequest } from "../base/last-request";
import type { Host } from "../base/view";

export abstract class AskingSection<Query extends object, Answer> {
  protected abstract query: Query;
  private requests: LastRequest;

  /** With a `button`, it waits for a click on that, since the answer may take a replay. */
  constructor(
    readonly element: HTMLElement,
    host: Host,
    private about: { request: string; node: number },
    button: string | null,
  ) {
    this.requests = new LastRequest(host);
    const load = () => {
      fill(element, h("div.jv-muted", "Waiting for the kernel…"));
      this.requests.soon(() => element.isConnected && this.fetch({}));
    };
    if (button) fill(element, h("button.jv-button", { onclick: load }, button));
    else load();
  }

  protected abstract show(answer: Answer): void;

  protected fetch(change: Partial<Query>): Promise<void> {
    Object.assign(this.query, change);
    const { request, node } = this.about;
    return this.requests.send<Answer>(
      request,
      { node, ...this.query },
      (answer) => this.show(answer),
      (message) => fill(this.element, h("div.jv-muted.jv-message", message)),
    );
  }
}
