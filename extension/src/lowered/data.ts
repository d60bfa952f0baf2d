/** What `jitviz.views.lowered` sends. An error is null where it is infinite. */
import type { GraphUpdate } from "../graph/data";

export type Fate = "kernel" | "folded" | "removed" | "input" | "recomputed" | "eager" | "unmatched";
export type SentError = number | null;
/** The worst output's error, or nothing until it is measured. */
export type Output = [SentError] | [];
export type Target = number | string;

/** What there is besides where `torch.compile` made the kernels. The first lists are by kernel. */
export interface CompiledData {
  graph: number[];
  stage: number[];
  match: ("exact" | "line" | "nearest")[];
  /** An index into `definitions`, which are empty where a notebook had no room for them. */
  definition: number[];
  call: string[];
  /** The handles behind each output, by the name of its parameter. */
  outputs: Record<string, number[]>[];
  definitions: string[];
  /** The handles that were matched only by their line. */
  byLine: number[];
  /** The unmatched handles that compute something. Older notebooks have none. */
  missing?: number[];
  /** A stack is one of the traced graph's, or -1. */
  breaks: { stack: number; reason: string }[];
  notices: string[];
}

export type Ability = "step" | "profile";
export type Side = "compiled" | "eager" | "neither";

export interface MethodData {
  name: string;
  compiled?: CompiledData | null;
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

/** Handles in fp32. */
export interface Choice {
  kept: number[];
  python: string;
}

/** Some of a method's samples. One by itself has a number, unless it is no longer kept. */
export interface Group {
  count: number;
  number: number | null;
}

export interface Samples {
  listed: { key: string; number: number; output: Output }[];
  /** Of all so far, and of those that a fit would use. */
  count: number;
  measured: number;
  /** What the buttons run, and what the verdict is of. */
  inUse: Group;
  judged: Group;
}

/** One trial of a fit. */
export interface Tried {
  kept: number;
  bytes: number;
  error: SentError;
  /** The fit gave up at a sample that failed, so the error may be larger. */
  isBound: boolean;
  isFit: boolean;
  isShown: boolean;
}

export interface Choices {
  /** The name of the user's, if the errors are not relative L2. */
  metric: string | null;
  tolerance: SentError;
  tried: Tried[];
}

/** What has been found of one method. */
export interface MethodVerdict {
  method: string;
  output: Output;
  /** That of the user's own module, on the same samples. */
  before: Output;
  trials: [kept: number, error: SentError][];
  fit: (Choice & { output: Output }) | null;
  samples: Samples | null;
  choices?: Choices | null;
}

export interface Breakpoint {
  target: Target;
  handles: number[];
  line: [path: string, line: number] | null;
}

export interface DebuggerState {
  method: string;
  sample?: Group;
  /** Of the next kernel. */
  position: number;
  reason: "start" | "step" | "breakpoint" | "nonfinite" | "inaccurate" | "error" | "end";
  breakpoints: Breakpoint[];
  nonfinite: boolean;
  tolerance: number | null;
}

export interface State {
  format: 2;
  running: "compare" | "profile" | "fit_precision" | null;
  /** The one that was measured last. */
  method: string | null;
  rows: [handle: number, error: SentError, own: SentError, nonfinite: boolean][];
  times: [kernel: string, microseconds: number][];
  /** Against eager PyTorch: the side nearer a float64 run, and how far each is from that. */
  remarks?: [
    handle: number,
    nearer: Side | null,
    compiled: SentError,
    eager: SentError,
    isRandom: boolean,
    note: string,
  ][];
  /** Of the eager ops that each kernel replaced. */
  eagerTimes?: [kernel: string, microseconds: number][];
  /** Why the latest figures may mislead. */
  cautions?: string[];
  verdicts: MethodVerdict[];
  variant: (Choice & { shown: boolean }) | null;
  debugger: DebuggerState | null;
  /** Null for debug info alone, which cannot run. */
  module: {
    kept: number[];
    isDebugger: boolean;
    isAnswering: boolean;
    canUndo: boolean;
    lacks?: Ability[];
  } | null;
}

export type LoweredData = State & { structure?: Structure };

export const errorOf = (sent: SentError): number => sent ?? Infinity;
