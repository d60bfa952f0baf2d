/** The host of views that have no kernel: saved notebook outputs and offline pages. */
import type { Host, View } from "../base/view";
import { mount } from "../mount";

export const STORED_MIME = "application/vnd.jitviz.view+json";
export const STORED_VERSION = 2;

/** A snapshot as `jitviz.views.stored` packs it. */
export interface Stored {
  version: number;
  kind: string;
  /** JSON, gzipped, in base64. */
  data: string;
}

export async function unpack(stored: Stored): Promise<unknown> {
  if (stored.version > STORED_VERSION) {
    throw new Error("a newer jitviz saved this view; upgrade jitviz to open it");
  }
  const bytes = Uint8Array.from(atob(stored.data), (character) => character.charCodeAt(0));
  const text = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"));
  return new Response(text).json();
}

export async function mountStored(
  stored: Stored,
  parent: HTMLElement,
  host: Host = { select() {} },
): Promise<View> {
  const data = await unpack(stored);
  const view = mount(stored.kind, parent, host);
  view.update(data, true);
  view.disconnect?.();
  return view;
}
