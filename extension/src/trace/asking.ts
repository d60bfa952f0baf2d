/** A section of the Details pane that asks the kernel about one node. The last request wins. */
import { fill, h } from "../base/dom";
import type { Host } from "../base/view";

/** Stepping through nodes with the keys should not queue a replay for each. */
const DELAY_MS = 150;

export abstract class AskingSection<Query extends object, Answer> {
  protected abstract query: Query;
  private requests = 0;

  /** With a `button`, it waits for a click on that, since the answer may take a replay. */
  constructor(
    readonly element: HTMLElement,
    private host: Host,
    private about: { request: string; node: number },
    button: string | null,
  ) {
    const load = () => {
      fill(element, h("div.jv-muted", "Waiting for the kernel…"));
      setTimeout(() => element.isConnected && void this.fetch({}), DELAY_MS);
    };
    if (button) fill(element, h("button.jv-button", { onclick: load }, button));
    else load();
  }

  protected abstract show(answer: Answer): void;

  protected async fetch(change: Partial<Query>): Promise<void> {
    Object.assign(this.query, change);
    const turn = ++this.requests;
    const { request, node } = this.about;
    try {
      const answer = await this.host.request?.<Answer>(request, { node, ...this.query });
      if (answer && turn === this.requests) this.show(answer);
    } catch (error) {
      fill(this.element, h("div.jv-muted.jv-message", (error as Error).message));
    }
  }
}
