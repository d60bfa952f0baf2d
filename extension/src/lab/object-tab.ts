/** A tab that shows an object of the kernel, and follows its variable to the next one. */
import type { NotebookPanel } from "@jupyterlab/notebook";
import { UUID } from "@lumino/coreutils";
import { Widget } from "@lumino/widgets";
import { h } from "../base/dom";
import type { Host, SourcePlace, View } from "../base/view";
import { mount } from "../mount";
import { Link } from "./link";
import { type Polled, Polling } from "./polling";
import { notice } from "./saved";

export interface Subject {
  name: string | null;
  key: string;
}

/** From `jitviz.views.lab.tabs`. Without news there is no `data`. */
interface Reading {
  key: string;
  kind: string;
  sequence: number;
  selection: number[] | null;
  fresh?: boolean;
  data?: unknown;
}

export class ObjectTab extends Widget implements Polled {
  private tab = UUID.uuid4();
  private polling = new Polling(this);
  private link: Link;
  private holder = h("div.jv-lab-holder");
  private lack: HTMLElement | null = null;
  private view: View | null = null;
  /** Of the object that `view` is live for. */
  private key: string | null = null;
  private sequence = 0;
  private selection = "";

  constructor(
    notebook: NotebookPanel,
    private subject: Subject,
    private openSource: (place: SourcePlace) => void,
  ) {
    super();
    this.node.append(this.holder);
    this.link = Link.of(notebook);
    this.polling.follow(this.link);
  }

  async poll(link: Link): Promise<boolean> {
    const { tab, sequence, subject } = this;
    const reading = await link.look<Reading | null>("read", { tab, sequence, ...subject });
    if (this.isDisposed) return false;
    if (!reading) {
      this.showLack("absent");
      this.view?.dispose();
      this.view = null;
      return false;
    }
    this.lack?.remove();
    if (reading.key !== this.key) this.remount(reading);
    this.sequence = reading.sequence;
    if ("data" in reading) this.view?.update(reading.data, !!reading.fresh);
    // Only a change in the kernel counts: our own choice may still wait for the running cell.
    if (reading.selection && reading.selection.join() !== this.selection) {
      this.selection = reading.selection.join();
      this.view?.setSelection(reading.selection);
    }
    return "data" in reading;
  }

  showLack(cause: "no kernel" | "absent" | Error): void {
    const { name } = this.subject;
    const texts = {
      "no kernel": "The notebook has no running kernel.",
      absent: name
        ? `The kernel has no ${name} to show. Run the cell that makes it.`
        : "The kernel no longer has this object.",
    };
    const lack = cause instanceof Error ? notice(cause.message, "jv-bad") : notice(texts[cause]);
    if (!this.lack?.isConnected || this.lack.textContent !== lack.textContent) {
      this.lack?.remove();
      this.node.prepend((this.lack = lack));
    }
    if (this.key) this.view?.disconnect?.();
    this.key = null;
    this.sequence = 0;
  }

  override dispose(): void {
    if (this.isDisposed) return;
    this.link.look("close", { tab: this.tab }).catch(() => null);
    this.view?.dispose();
    super.dispose();
  }

  protected override onAfterShow(): void {
    this.polling.wake();
  }

  protected override onAfterAttach(): void {
    this.polling.wake();
  }

  private remount({ key, kind }: Reading): void {
    const { link, tab, openSource } = this;
    const host: Host = {
      select: (ids) => void link.act("select", { tab, key, ids }).catch(() => null),
      request: (name, args = {}) => link.act("ask", { tab, name, args }),
      requestNow: (name, args) => link.look(name, args),
      openSource,
    };
    this.view?.dispose();
    this.view = mount(kind, this.holder, host);
    this.key = key;
    this.subject = { ...this.subject, key };
    this.selection = "";
  }
}
