/** What `jitviz.views.trace_feed` sends. */
import type { GraphUpdate } from "../graph/data";

export interface Stats {
  min: (number | null)[];
  max: (number | null)[];
  /** By node id, where they are not both 0. */
  counts: Record<number, [nan: number, inf: number] | undefined>;
}

export interface Run {
  running: boolean;
  /** How many nodes the kernel has, which may be more than it has sent. */
  nodes: number;
  openScope: number | null;
  obstacles: [reason: string, node: number | null][];
  error?: string;
  stats?: Stats;
  /** From where harmful NaN or infinity is born, to a result. */
  nonfinite?: number[];
}

export interface TraceData {
  graph: GraphUpdate;
  /** Null for a graph that did not run here. */
  run: Run | null;
  notices: string[];
}
