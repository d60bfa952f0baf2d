/** Requests to `jitviz.views.lab.kernel`, in whichever kernel a notebook has now. */
import type { ISessionContext } from "@jupyterlab/apputils";
import { PageConfig } from "@jupyterlab/coreutils";
import type { NotebookPanel } from "@jupyterlab/notebook";
import { type Kernel, KernelMessage } from "@jupyterlab/services";
import { Signal } from "@lumino/signaling";

const REQUEST = "jitviz_request";
const PROTOCOL = 2;
const MARKER = "jitviz";
/** A kernel that was replaced behind our back never answers. */
const PROBE_MS = 5_000;
const LOOK_MS = 120_000;
const ENDS = ["starting", "restarting", "autorestarting", "terminating", "dead"];

/** `absent`: the kernel has made no object of jitviz yet, and must not be asked for any. */
export type Presence = "no kernel" | "absent" | "present";

/** The kernel went away before it answered. */
export class Lost extends Error {}

interface Reply {
  content: { status: string; evalue?: string; rest?: number; comms?: object };
  buffers?: (ArrayBuffer | DataView)[];
}

const links = new WeakMap<NotebookPanel, Link>();

export class Link {
  /** The kernel started or ended some work, or was replaced. */
  readonly changed = new Signal<this, void>(this);
  /** How long the kernel asked to be left alone after its last answer. */
  restMs = 100;
  private present = false;
  private waiting = new Set<() => void>();

  static of(notebook: NotebookPanel): Link {
    const link = links.get(notebook) ?? new Link(notebook.sessionContext);
    links.set(notebook, link);
    return link;
  }

  private constructor(private session: ISessionContext) {
    // Or each answer would show a busy kernel as idle.
    const untracked = JSON.parse(PageConfig.getOption("untracked_message_types") || "[]");
    const types = new Set([...untracked, REQUEST, "comm_info_request"]);
    PageConfig.setOption("untracked_message_types", JSON.stringify([...types]));

    session.kernelChanged.connect(() => this.reset());
    session.connectionStatusChanged.connect(() => this.reset());
    session.statusChanged.connect((_, status) =>
      ENDS.includes(status) ? this.reset() : this.changed.emit(),
    );
  }

  get busy(): boolean {
    return this.kernel?.status !== "idle";
  }

  async presence(): Promise<Presence> {
    const { kernel } = this;
    if (!kernel) return "no kernel";
    if (!this.present && (await kernel.spec)?.language.toLowerCase() === "python") {
      const reply = await this.send("control", "comm_info_request", { target_name: MARKER });
      this.present = Object.keys(reply.content.comms ?? {}).length > 0;
    }
    return this.present ? "present" : "absent";
  }

  /** Answered while a cell runs. */
  look<Answer>(name: string, args: object = {}): Promise<Answer> {
    return this.request("control", name, args);
  }

  /** Answered once the running cell has ended. */
  act<Answer>(name: string, args: object): Promise<Answer> {
    return this.request("shell", name, args);
  }

  private get kernel(): Kernel.IKernelConnection | null {
    const kernel = this.session.session?.kernel;
    return kernel?.connectionStatus === "connected" && !ENDS.includes(kernel.status)
      ? kernel
      : null;
  }

  private reset(): void {
    this.present = false;
    for (const giveUp of [...this.waiting]) giveUp();
    this.changed.emit();
  }

  private async request<Answer>(channel: "control" | "shell", name: string, args: object) {
    if (!this.present) throw new Lost("The kernel of this view is gone.");
    const { content, buffers } = await this.send(channel, REQUEST, {
      protocol: PROTOCOL,
      name,
      args,
    });
    if (channel === "control") this.restMs = 1000 * (content.rest ?? 1);
    if (content.status !== "ok") throw new Error(content.evalue);
    return JSON.parse(new TextDecoder().decode(buffers?.[0])) as Answer;
  }

  private send(channel: "control" | "shell", msgType: string, content: object): Promise<Reply> {
    const { kernel } = this;
    if (!kernel) return Promise.reject(new Lost("The kernel has stopped."));
    const options = { channel, msgType, content, session: kernel.clientId };
    // JupyterLab's types list the protocol's own messages only.
    const message = KernelMessage.createMessage(options as never) as never;
    const future =
      channel === "control"
        ? kernel.sendControlMessage(message, true)
        : kernel.sendShellMessage(message, true);
    const limit = msgType === REQUEST ? LOOK_MS : PROBE_MS;
    const timer = channel === "control" ? setTimeout(() => this.reset(), limit) : undefined;
    const giveUp = () => future.dispose();
    this.waiting.add(giveUp);
    return (future.done as Promise<unknown>)
      .catch(() => Promise.reject(new Lost("The kernel has stopped.")))
      .finally(() => {
        clearTimeout(timer);
        this.waiting.delete(giveUp);
      }) as Promise<Reply>;
  }
}
