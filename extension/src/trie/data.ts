/** What `TrieFeed` sends. It is always a whole snapshot. */
import type { SourcePlace } from "../base/view";

export interface Site extends SourcePlace {
  lines: [number, string][];
}

export type Op = [id: number, name: string, hits: number, site: number | null];

/** Nodes with no fork between them. The root is a run too, with the id 0. */
export interface Run {
  id: number;
  parent: number | null;
  count: number;
  ranges: [first: number, last: number][];
  /** The successors of its last node, shown or not. */
  branches: number;
  /** Held back until the user asks for more of its parent's branches. */
  spare?: boolean;
  /** Whether a step has ended at its last node. */
  ends: boolean;
  /** The first of its ops. */
  ops: Op[];
  last: Op;
  /** What a hit on its first node must match. */
  key: [name: string, text: string][];
  scope: string;
  caller: number | null;
}

/** In a run, or in the branches below it that are not shown. */
export interface Place {
  run: number;
  hidden: boolean;
}

/** One step, or the means of several, which `step` then stands for. */
export interface Bar {
  first: number;
  last: number;
  step: number;
  isNew: boolean;
  recompiled: boolean;
  hits: number;
  misses: number;
  time: number;
  notes: string[];
  end: Place | null;
  /** The largest gradient norm of its steps, where any was measured. */
  norm?: number | "NaN" | "inf";
}

/** A layer whose gradient norm has grown, with its norms in the last steps. */
export interface Growth {
  layer: string;
  factor: number;
  norms: number[];
}

/** Of a watch with `nonfinite="raise"`. */
export interface Training {
  failure: { step: number; text: string } | null;
  /** The step whose graph the kernel keeps. */
  newest: number | null;
  grown: Growth[];
}

export interface Finding {
  cause: string;
  steps: string;
  step: number;
  text: string;
  mend: string;
  site: number | null;
  node: number | null;
}

export interface WatchData {
  steps: number;
  cleared?: boolean;
  training?: Training | null;
  verdict: { state: string; text: string };
  timeline: Bar[];
  findings: Finding[];
  unlisted: number;
  floats: string[];
  floatAdvice: string;
}

export interface TrieData {
  title: string;
  live: boolean;
  nodes: number;
  limit: number;
  evicted: number;
  hits: number;
  misses: number;
  runs: Run[];
  cursor: Place & { id: number; done: number };
  newest: Place | null;
  sites: Site[];
  watch: WatchData | null;
}

export const hitsOf = (run: Run) => run.ops[0][2];

export function runHolding(data: TrieData, id: number): Run | undefined {
  return data.runs.find((run) => run.ranges.some(([first, last]) => first <= id && id <= last));
}

/** In the order they were made, so that a branch keeps its place as the loop goes on. */
export function childrenOf(data: TrieData, run: Run): Run[] {
  return data.runs.filter((other) => other.parent === run.id).sort((a, b) => a.id - b.id);
}

/** Steps part ways here: for several branches, or because some end and others go on. */
export function isFork(run: Run): boolean {
  return run.branches > 1 || (run.ends && run.branches > 0);
}
