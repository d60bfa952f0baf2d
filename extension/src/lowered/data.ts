/** What `jitviz.views.lowered` sends. An error is null where it is infinite. */
import type { GraphUpdate } from "../graph/data";

export type Fate = "kernel" | "folded" | "removed" | "input";
export type SentError = number | null;
/** The worst output's error, or nothing until it is measured. */
export type Output = [SentError] | [];
export type Target = number | string;

export interface MethodData {
  name: string;
  traced: GraphUpdate;
  /** Node `n` is kernel `n`. */
  lowered: GraphUpdate;
  handles: {
    id: number[];
    /** The traced node that is drawn for it, or -1. */
    node: number[];
    op: string[];
    label: string[];
    scope: string[];
    stack: number[];
    fate: Fate[];
  };
  /** Nodes that are parts of another's op. */
  parts: [node: number, handle: number][];
  kernels: {
    name: string[];
    op: string[];
    handles: number[][];
    leading: number[];
    /** The positions of those that only convert for others. */
    helpers: number[];
    precision: string[];
  };
}

export interface Structure {
  name: string;
  backend: string;
  precision: string;
  methods: MethodData[];
  /** How many kernels a notebook had no room for. If any, it has no graphs either. */
  omitted: number;
}

/** Handles in fp32, and what comes of them. */
export interface Choice {
  kept: number[];
  output: Output;
  python: string;
}

export interface Breakpoint {
  target: Target;
  handles: number[];
  line: [path: string, line: number] | null;
}

export interface DebuggerState {
  method: string;
  /** Of the next kernel. */
  position: number;
  reason: "start" | "step" | "breakpoint" | "nonfinite" | "inaccurate" | "error" | "end";
  breakpoints: Breakpoint[];
  nonfinite: boolean;
  tolerance: number | null;
}

export interface State {
  running: "compare" | "profile" | "fit_precision" | null;
  rows: [handle: number, error: SentError, own: SentError, nonfinite: boolean][];
  output: Output;
  times: [kernel: string, microseconds: number][];
  trials: [kept: number, error: SentError][];
  fit: Choice | null;
  variant: (Choice & { shown: boolean; before: Output }) | null;
  debugger: DebuggerState | null;
  /** Null for debug info alone, which cannot run. `sampled` is the method that has a sample. */
  module: { sampled: string | null; kept: number[]; isDebugger: boolean } | null;
}

export type LoweredData = State & { structure?: Structure };

export const errorOf = (sent: SentError): number => sent ?? Infinity;
