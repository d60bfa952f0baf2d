/** Keeps a widget up to date with a kernel, one request at a time, and only while it is seen. */
import type { Widget } from "@lumino/widgets";
import { type Link, Lost, type Presence } from "./link";

/** Threads may change an object while the kernel is idle. */
const IDLE_MS = 1000;
const PROBE_REST_MS = 400;

export interface Polled extends Widget {
  /** Asks and draws. Returns whether more news is likely. */
  poll(link: Link): Promise<boolean>;
  /** There is nothing to ask, or asking failed. */
  showLack(cause: Exclude<Presence, "present"> | Error): void;
}

export class Polling {
  private link: Link | null = null;
  private timer: number | undefined;
  private running = false;
  private woken = false;
  private restUntil = 0;

  constructor(private widget: Polled) {
    document.addEventListener("visibilitychange", this.wake);
    widget.disposed.connect(() => {
      document.removeEventListener("visibilitychange", this.wake);
      this.follow(null);
    });
  }

  follow(link: Link | null): void {
    this.link?.changed.disconnect(this.wake);
    this.link = link;
    this.link?.changed.connect(this.wake);
    this.restUntil = 0;
    this.wake();
  }

  readonly wake = (): void => {
    this.woken = true;
    if (!this.running) this.schedule(0);
  };

  private schedule(delay: number): void {
    clearTimeout(this.timer);
    const rest = this.restUntil - performance.now();
    this.timer = setTimeout(() => void this.run(), Math.max(delay, rest));
  }

  private async run(): Promise<void> {
    const { link, widget } = this;
    if (!link || widget.isDisposed || !widget.isVisible || document.hidden) return;
    this.running = true;
    this.woken = false;
    let delay: number | null = null;
    try {
      const presence = await link.presence();
      if (link !== this.link) return;
      if (presence === "present") {
        delay = (await widget.poll(link)) || link.busy ? 0 : IDLE_MS;
        this.restUntil = performance.now() + link.restMs;
      } else {
        widget.showLack(presence);
        if (presence === "absent" && link.busy) delay = 0;
        this.restUntil = performance.now() + PROBE_REST_MS;
      }
    } catch (error) {
      if (!(error instanceof Lost) && link === this.link) widget.showLack(error as Error);
      delay = IDLE_MS;
    } finally {
      this.running = false;
      if (this.woken || delay !== null) this.schedule(this.woken ? 0 : (delay ?? 0));
    }
  }
}
