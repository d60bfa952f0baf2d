/** The Cancel button, which has to reach a kernel that is in the middle of a cell. */
import { fill, h } from "../base/dom";
import type { Host } from "../base/view";

/** An idle kernel answers sooner. */
const PATIENCE_MS = 700;
const WAITING =
  "Waiting for the notebook's kernel, which is busy. Interrupt it to cancel its calls now.";

export class Cancel {
  readonly button = h(
    "button.jv-button",
    { title: "Cancel the calls that have not ended", onclick: () => void this.cancel() },
    "Cancel",
  );
  readonly notice = h("div.jv-notice.jv-warn", { role: "status", hidden: true });
  /** The kernel's name for the cluster. */
  cluster: string | undefined;

  constructor(private host: Host) {}

  private async cancel(): Promise<void> {
    const { button, host, cluster } = this;
    button.disabled = true;
    fill(button, "Cancelling…");
    const timer = setTimeout(() => this.say(WAITING), PATIENCE_MS);
    const inTurn = () => host.request?.("cancel");
    try {
      await (host.requestNow?.("cancel", { cluster }).catch(inTurn) ?? inTurn());
      this.say("");
    } catch (error) {
      this.say((error as Error).message);
    } finally {
      clearTimeout(timer);
      button.disabled = false;
      fill(button, "Cancel");
    }
  }

  private say(text: string): void {
    fill(this.notice, text);
    this.notice.hidden = !text;
  }
}
