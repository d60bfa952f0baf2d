/** What the cluster's feed sends. Times are in seconds. */
import type { SourcePlace } from "../base/view";

export const STATES = ["running", "pending", "done", "failed", "cancelled"] as const;
export type State = (typeof STATES)[number];

export const TONES: Record<State, string> = {
  running: "jv-live",
  pending: "jv-warn",
  done: "jv-good",
  failed: "jv-bad",
  cancelled: "",
};

export interface Place extends SourcePlace {
  function: string;
  /** Whether it is the user's code, and not a library's. */
  own?: boolean;
  lines: [number, string][];
}

export interface Call {
  id: number;
  /** Its index in a `map`. */
  sample?: number | null;
  target: string;
  detail: string;
  arguments: [name: string, text: string][];
  bytes: number;
  state: State;
  worker: string | null;
  submitted: number;
  started: number | null;
  seconds: number | null;
  result: string;
  error: string;
  /** The line that made the call. */
  site: Place | null;
  /** The stack that failed, innermost first. */
  blame: Place[];
}

export interface ClusterData {
  /** Old notebooks have no `name` or `maps`, and their calls no `sample`. */
  name?: string;
  /** How many are under way. One may have no open call, while it reads its next sample. */
  maps?: number;
  address: string;
  status: "open" | "closed" | "lost";
  /** Each worker's number of threads. */
  workers: Record<string, number>;
  counts: Record<State, number>;
  now: number;
  calls: Call[];
}

/** How long a call has run on its worker, so far if it still does. */
export function durationOf(call: Call, now: number): number | null {
  return call.started === null ? null : (call.seconds ?? Math.max(now - call.started, 0));
}

export function hostOf(address: string): string {
  return address.replace(/^\w+:\/\//, "");
}
