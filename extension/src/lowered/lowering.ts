/** One lowered method: the links between its lines, nodes, handles and kernels. */
import { categoryOf, shortName } from "../graph/categories";
import type { Frame, Graph } from "../graph/data";
import {
  type CompiledData,
  errorOf,
  type Fate,
  type MethodData,
  type Side,
  type State,
} from "./data";

export interface Accuracy {
  error: number;
  own: number;
  nonfinite: boolean;
}

export interface Remark {
  nearer: Side | null;
  compiled: number;
  eager: number;
  /** Its error is one of different random draws, and so is not shown. */
  isRandom: boolean;
  note: string;
}

export interface GraphBreak {
  /** Innermost first. */
  frames: Frame[];
  reason: string;
}

export interface Handle {
  id: number;
  node: number;
  op: string;
  name: string;
  scope: string;
  /** Innermost first. */
  frames: Frame[];
  fate: Fate;
  /** It computes something in eager PyTorch, and the compiled run has no such op. */
  isMissing: boolean;
  /** The one that is most like it comes first. */
  kernels: Kernel[];
  accuracy?: Accuracy;
  remark?: Remark;
}

export interface Kernel {
  position: number;
  name: string;
  op: string;
  precision: string;
  handles: Handle[];
  leading: Handle;
  /** What to call it, and where it is, in the source's terms. */
  title: string;
  scope: string;
  /** It only converts for other kernels, whose handles it borrows. */
  isHelper: boolean;
  accuracy?: Accuracy;
  time?: number;
  /** Of the eager ops that it replaced. */
  eagerTime?: number;
}

/** A kernel of more, such as a delegate, is not named after its first. */
const MOST_OPS_UNDER_ONE_NAME = 5;

/** Inductor's `cpp_fused_add_mul` without the start that all its kernels share. */
const fusedOps = (op: string) => op.replace(/^((cpp|triton_\w+?)_fused)?_+/, "");

/** Its number tells one of Inductor's kernels from the others, and a narrow cell would cut it. */
export const shortKernelName = (name: string) =>
  name
    .replace(/^(extern_kernels|torch\.ops\.\w+)\._*/, "")
    .replace(/(?<=_fused)_.{12,}(?=_\d+(#\d+)?$)/, "…");

export function commonScope(handles: Handle[]): string {
  const [first, ...others] = handles.map(({ scope }) => scope.split("."));
  const end = first.findIndex((step, at) => others.some((other) => other[at] !== step));
  return (end < 0 ? first : first.slice(0, end)).join(".");
}

export function unique<Member>(members: Member[]): Member[] {
  return [...new Set(members)];
}

export function kernelsOf(handles: Handle[]): Kernel[] {
  return unique(handles.flatMap(({ kernels }) => kernels)).sort((a, b) => a.position - b.position);
}

export function worstOf(parts: (Handle | Kernel)[]): Accuracy | undefined {
  let worst: Accuracy | undefined;
  for (const { accuracy } of parts) {
    if (!accuracy) continue;
    worst = {
      error: Math.max(worst?.error ?? 0, accuracy.error),
      own: Math.max(worst?.own ?? 0, accuracy.own),
      nonfinite: !!worst?.nonfinite || accuracy.nonfinite,
    };
  }
  return worst;
}

export function timeOf(kernels: Kernel[], key: "time" | "eagerTime" = "time"): number | undefined {
  const timed = kernels.flatMap((kernel) => kernel[key] ?? []);
  return timed.length ? timed.reduce((sum, time) => sum + time) : undefined;
}

function push<Key, Member>(groups: Map<Key, Member[]>, key: Key, member: Member): void {
  const group = groups.get(key);
  if (!group) groups.set(key, [member]);
  else if (group.at(-1) !== member) group.push(member);
}

export class Lowering {
  readonly name: string;
  readonly handles = new Map<number, Handle>();
  readonly kernels: Kernel[];
  readonly compiled: CompiledData | undefined;
  readonly breaks: GraphBreak[];
  hasErrors = false;
  hasRandom = false;
  totalEagerTime: number | undefined;
  totalTime: number | undefined;
  private byNode = new Map<number, Handle[]>();
  private partsOf = new Map<number, number[]>();
  private byLine = new Map<string, Handle[]>();

  /** `graph` is the traced one, which holds the frames and files. */
  constructor(
    { name, handles, kernels, parts, compiled }: MethodData,
    readonly graph: Graph,
  ) {
    this.name = name;
    this.compiled = compiled ?? undefined;
    const missing = new Set(compiled?.missing);
    this.breaks = (compiled?.breaks ?? []).map(({ stack, reason }) => ({
      frames: graph.framesOf(stack),
      reason,
    }));
    handles.id.forEach((id, row) => {
      const handle: Handle = {
        id,
        node: handles.node[row],
        op: handles.op[row],
        name:
          (handles.op[row].includes(".") ? "" : handles.label[row]) || shortName(handles.op[row]),
        scope: handles.scope[row],
        frames: graph.framesOf(handles.stack[row]),
        fate: handles.fate[row],
        isMissing: missing.has(id),
        kernels: [],
      };
      this.handles.set(id, handle);
      push(this.byNode, handle.node, handle);
      if (handle.fate === "input" || graph.weights.has(handle.node)) return;
      for (const { file, line } of handle.frames) push(this.byLine, `${file}:${line}`, handle);
    });
    for (const [node, id] of parts) {
      for (const handle of this.find([id])) push(this.byNode, node, handle);
      push(this.partsOf, id, node);
    }
    const helpers = new Set(kernels.helpers);
    this.kernels = kernels.name.map((name, position) => {
      const [op, precision] = [kernels.op[position], kernels.precision[position]];
      const members = this.find(kernels.handles[position]);
      const [leading] = this.find([kernels.leading[position]]);
      const isLarge = members.length > MOST_OPS_UNDER_ONE_NAME;
      const scope = isLarge ? commonScope(members) : leading.scope;
      const title = compiled ? fusedOps(op) : isLarge ? op : leading.name;
      const isHelper = helpers.has(position);
      return { position, name, op, precision, handles: members, leading, title, scope, isHelper };
    });
    for (const kernel of this.kernels) {
      for (const handle of kernel.handles) handle.kernels.push(kernel);
    }
    for (const { op, kernels } of this.handles.values()) {
      const working = kernels.filter(({ isHelper }) => !isHelper);
      const main = working.findLast((k) => categoryOf(k.op) === categoryOf(op)) ?? working[0];
      if (main) kernels.unshift(...kernels.splice(kernels.indexOf(main), 1));
    }
  }

  measure({ rows, times, remarks = [], eagerTimes = [] }: State): void {
    for (const handle of this.handles.values()) handle.accuracy = handle.remark = undefined;
    for (const [id, nearer, compiled, eager, isRandom, note] of remarks) {
      for (const handle of this.find([id]))
        handle.remark = {
          nearer,
          compiled: errorOf(compiled),
          eager: errorOf(eager),
          isRandom,
          note,
        };
    }
    this.hasRandom = remarks.some(([, , , , isRandom]) => isRandom);
    for (const [id, error, own, nonfinite] of rows) {
      const handle = this.handles.get(id);
      if (handle) handle.accuracy = { error: errorOf(error), own: errorOf(own), nonfinite };
    }
    const [timeByName, eagerByName] = [new Map(times), new Map(eagerTimes)];
    for (const kernel of this.kernels) {
      kernel.accuracy = kernel.isHelper ? undefined : worstOf(kernel.handles);
      kernel.time = timeByName.get(kernel.name);
      kernel.eagerTime = eagerByName.get(kernel.name);
    }
    this.hasErrors = this.kernels.some(({ accuracy }) => accuracy);
    this.totalTime = timeOf(this.kernels);
    this.totalEagerTime = timeOf(this.kernels, "eagerTime");
  }

  find(ids: number[]): Handle[] {
    return ids.flatMap((id) => this.handles.get(id) ?? []);
  }

  atNodes(nodes: number[]): Handle[] {
    return unique(nodes.flatMap((node) => this.byNode.get(node) ?? []));
  }

  /** The ops that ran from a line, directly or through calls. */
  atLine(file: number, line: number): Handle[] {
    return this.byLine.get(`${file}:${line}`) ?? [];
  }

  nodesOf(handles: Handle[]): number[] {
    const nodes = handles.flatMap(({ id, node }) => [node, ...(this.partsOf.get(id) ?? [])]);
    return unique(nodes).sort((a, b) => a - b);
  }

  /** `model.py:12` */
  placeOf({ frames: [frame] }: Handle): string {
    return frame ? this.graph.placeOf(frame).replace(/.*[/\\]/, "") : "";
  }

  /** The op in it that adds most to a kernel's error, where its ops were told apart. */
  blamed({ handles, accuracy }: Kernel): Handle | undefined {
    const worst = handles.filter((handle) => handle.accuracy?.own === accuracy?.own);
    return this.compiled && worst.length === 1 ? worst[0] : undefined;
  }

  /** The first kernel whose own error is of the order of the worst. */
  culprit(): Kernel | undefined {
    const harm = ({ accuracy }: Kernel) => Math.min(accuracy?.own ?? 0, 1);
    const worst = this.kernels.reduce((most, kernel) => Math.max(most, harm(kernel)), 0);
    const least = worst < 0.5 ? worst : 0.25;
    const suspects = this.kernels.filter((kernel) => worst > 0 && harm(kernel) >= least);
    // Kernels whose values cannot be seen apart share one error, which the rounding ones made.
    const alike = suspects.filter(({ accuracy }) => accuracy?.own === suspects[0].accuracy?.own);
    const isMain = (kernel: Kernel) => kernel.leading.kernels[0] === kernel;
    const rounds = (kernel: Kernel) =>
      kernel.precision !== "fp32" && categoryOf(kernel.op) !== "shape";
    const rounding = Number.isFinite(alike[0]?.accuracy?.own) ? alike.filter(rounds) : [];
    return rounding.find(isMain) ?? alike.find(isMain) ?? alike[0];
  }
}

/** What is selected, with all that it is linked to. */
export class Focus {
  readonly chosen: Set<Handle>;
  /** Not selected, but in a kernel with something that is. */
  readonly fused: Set<Handle>;
  /** The handle to speak of. */
  readonly leading: Handle | undefined;

  constructor(
    readonly handles: Handle[] = [],
    readonly kernels: Kernel[] = kernelsOf(handles),
  ) {
    this.chosen = new Set(handles);
    const working = kernels.filter(({ isHelper }) => !isHelper);
    const mates = working.flatMap((kernel) => kernel.handles);
    this.fused = new Set(mates.filter((handle) => !this.chosen.has(handle)));
    const leader = working.map(({ leading }) => leading).find((h) => this.chosen.has(h));
    this.leading = leader ?? handles.find((h) => h.kernels.length) ?? handles[0];
  }

  static onKernels(kernels: Kernel[]): Focus {
    const handles = unique(kernels.flatMap((kernel) => kernel.handles));
    return new Focus(
      handles.sort((a, b) => a.id - b.id),
      kernels,
    );
  }

  get ids(): number[] {
    return this.handles.map(({ id }) => id);
  }
}
