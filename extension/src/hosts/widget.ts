/** The host of views inside an ipywidgets widget. */
import { h, styleShadowOf } from "../base/dom";
import type { Host, SourcePlace, View } from "../base/view";
import { mount } from "../mount";
import { hasNoKernel, type Message, type Model } from "./model";
import { Place } from "./place";
import { unpack } from "./stored";

/** Past this many updates, a view that opens late asks for a snapshot instead of replaying. */
const LONGEST_LOG = 2000;
const SNAPSHOT_WAIT_MS = 500;
/** Updating an output renders its widget anew; the old view waits this long to be moved over. */
const HANDOVER_MS = 3000;

declare global {
  /** Set by the JupyterLab extension, which knows where cells and files are. */
  var jitvizOpenSource: ((place: SourcePlace, from: HTMLElement) => void) | undefined;
  /** Likewise, since only the extension can reach a kernel's control channel. */
  var jitvizRequestNow:
    ((name: string, args: object, from: HTMLElement) => Promise<unknown>) | undefined;
}

interface Mounted {
  holder: HTMLElement;
  view: View;
  place: Place;
}

const decode = (buffer: DataView): unknown => JSON.parse(new TextDecoder().decode(buffer));

/** One for each widget model, which may be on screen several times. */
export class WidgetHost {
  private mounted = new Set<Mounted>();
  /** The last snapshot and every change since. */
  private log: DataView[] = [];
  private sequence: number | null = null;
  private asked = false;
  private connected = true;
  private selecting: Mounted | null = null;
  private pending = new Map<string, { resolve(reply: never): void; reject(error: Error): void }>();

  constructor(private model: Model) {
    model.on("change:selection", () => {
      for (const other of this.mounted) {
        if (other !== this.selecting) other.view.setSelection(model.get("selection"));
      }
    });
    model.on("comm_live_update", () => this.disconnect());
    model.on("comm:close", () => this.disconnect());
    void hasNoKernel(model).then((isStatic) => isStatic && this.disconnect());
  }

  receive(message: Message, [buffer]: DataView[]): void {
    if (message.type === "reply") {
      const waiting = this.pending.get(message.id);
      this.pending.delete(message.id);
      if (message.error !== undefined) waiting?.reject(new Error(message.error));
      else waiting?.resolve(decode(buffer) as never);
      return;
    }
    if (message.fresh) {
      this.log = [buffer];
      this.asked = false;
    } else if (message.sequence - 1 !== this.sequence) {
      this.askForSnapshot();
      return;
    } else if (this.log.length && this.log.push(buffer) > LONGEST_LOG) {
      this.log = [];
    }
    const isFirst = this.sequence === null;
    this.sequence = message.sequence;
    for (const { view } of this.mounted) {
      view.update(decode(buffer), message.fresh);
      if (isFirst) view.setSelection(this.model.get("selection"));
    }
  }

  render(element: HTMLElement): () => void {
    const orphan = [...this.mounted].find(
      ({ holder }) => !holder.isConnected && holder.dataset.seen,
    );
    orphan?.place.hold();
    const mounted = orphan ?? this.mountIn(element);
    element.append(mounted.holder);
    // Two views made in one go are both still off the page; neither may take the other's place.
    delete mounted.holder.dataset.seen;
    const sighting = new ResizeObserver(() => {
      if (!element.isConnected) return;
      styleShadowOf(element);
      mounted.holder.dataset.seen = "true";
      mounted.place.restore();
      sighting.disconnect();
    });
    sighting.observe(element);
    return () => {
      sighting.disconnect();
      setTimeout(() => {
        if (mounted.holder.parentElement !== element || !this.mounted.delete(mounted)) return;
        mounted.view.dispose();
      }, HANDOVER_MS);
    };
  }

  dispose(): void {
    this.disconnect();
    for (const { view } of this.mounted) view.dispose();
    this.mounted.clear();
    this.log = [];
  }

  private mountIn(element: HTMLElement): Mounted {
    const holder = h("div", { style: "padding-bottom: 4px" });
    element.append(holder);
    const host: Host = {
      select: (ids) => {
        this.selecting = mounted;
        this.model.set("selection", ids);
        this.selecting = null;
        if (this.connected) this.model.save_changes();
      },
      request: (name, args) => this.request(name, args),
    };
    const openSource = globalThis.jitvizOpenSource;
    if (openSource) host.openSource = (place) => openSource(place, holder);
    const requestNow = globalThis.jitvizRequestNow;
    if (requestNow) host.requestNow = (name, args) => requestNow(name, args, holder);
    const mounted = {
      holder,
      place: new Place(holder),
      view: mount(this.model.get("_kind"), holder, host),
    };
    this.mounted.add(mounted);
    this.log.forEach((buffer, index) => mounted.view.update(decode(buffer), index === 0));
    if (this.log.length) mounted.view.setSelection(this.model.get("selection"));
    else setTimeout(() => void this.recover(mounted), SNAPSHOT_WAIT_MS);
    if (!this.connected) mounted.view.disconnect?.();
    return mounted;
  }

  /** After a page reload, or in an exported page: shows what was stored until a kernel answers. */
  private async recover({ view, holder }: Mounted): Promise<void> {
    if (this.log.length) return;
    this.sequence = null;
    this.askForSnapshot();
    const stored = this.model.get("_stored");
    const data = stored && (await unpack(stored));
    if (this.log.length) return;
    if (data) {
      view.update(data, true);
      view.setSelection(this.model.get("selection"));
      if (!this.connected) view.disconnect?.();
    } else if (!this.connected) {
      const notice = h("div.jv-notice", "This view was saved without its data, and has no kernel.");
      holder.querySelector(".jv-root")?.prepend(notice);
    }
  }

  private askForSnapshot(): void {
    if (!this.asked && this.connected) this.model.send({ type: "snapshot" });
    this.asked = true;
  }

  private request<Reply>(name: string, args: object = {}): Promise<Reply> {
    if (!this.connected) return Promise.reject(new Error("The kernel of this view is gone."));
    // Every browser tab on the kernel hears every reply, so a counter would not do.
    const id = Math.random().toString(36).slice(2);
    this.model.send({ type: "request", id, name, args });
    return new Promise((resolve, reject) => this.pending.set(id, { resolve, reject }));
  }

  private disconnect(): void {
    if (!this.connected) return;
    this.connected = false;
    for (const { reject } of this.pending.values()) reject(new Error("The kernel has stopped."));
    this.pending.clear();
    for (const { view } of this.mounted) view.disconnect?.();
  }
}
