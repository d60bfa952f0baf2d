/** What `jitviz.views.trace.feed` sends. */
import type { GraphUpdate } from "../graph/data";

export interface Stats {
  min: (number | null)[];
  max: (number | null)[];
  /** By node id, where they are not both 0. */
  counts: Record<number, [nan: number, inf: number] | undefined>;
  /** The nodes whose NaN or infinity does harm. Older notebooks lack this, and `masked`. */
  harmed?: number[];
  /** The nodes whose least number is a mask, such as -1e9. */
  masked?: number[];
}

const HOST = { column: "Time", name: "Time", total: "Time in ops", after: "in ops", why: "" };
const CLOCKS = {
  launch: {
    column: "Launch",
    name: "Launch time",
    total: "Launch time",
    after: "to launch ops",
    why: "The time to hand each op to the device, which is not its cost. For the device's own time, trace with device_time=True or --device-time.",
  },
  device: {
    column: "Device",
    name: "Device time",
    total: "Device time",
    after: "of device time",
    why: "From the device's events around each op. An op on the CPU has its time there.",
  },
};

/** The words for a run's times. */
export const clockOf = (run: Run | null) => (run?.clock ? CLOCKS[run.clock] : HOST);

export interface Run {
  running: boolean;
  /** How many nodes the kernel has, which may be more than it has sent. */
  nodes: number;
  openScope: number | null;
  obstacles: [reason: string, node: number | null][];
  error?: string;
  /** As a file that was saved without them does. */
  lacksWeights?: boolean;
  stats?: Stats;
  /** From where harmful NaN or infinity is born, to a result. */
  nonfinite?: number[];
  /** In a graph with loops or branches: where in the run that starts, and what was not searched. */
  birth?: { isNan: boolean; within: string; doubt: string };
  /** Fused attention ops, and the softmaxes of attention that is written out. */
  attention?: number[];
  /** The nodes whose values `Trace.patched` replaced, each with its target's name. */
  patched?: [node: number, name: string][];
  /** What the times of the ops on an accelerator measure. A run without one lacks this. */
  clock?: keyof typeof CLOCKS;
  /** All nodes' times, in tenths of a microsecond, if they replace those that were sent. */
  times?: number[];
}

export interface TraceData {
  graph: GraphUpdate;
  /** Null for a graph that did not run here. */
  run: Run | null;
  notices: string[];
}

/** Tells whether a node's NaN or infinity does harm, as a mask's does not. */
export function harmTest({ stats, nonfinite }: Run): (node: number) => boolean {
  const harmed = new Set(stats?.harmed ?? nonfinite);
  return (node) => harmed.has(node);
}
