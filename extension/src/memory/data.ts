/** A run's buffers, from `jitviz.views.memory.feed`. */
import type { GraphUpdate } from "../graph/data";

export interface Device {
  name: string;
  peak: number;
  peakNode: number;
  resident: number;
  /** How the run ended if it raised, or "". */
  failure: string;
  limits: string[];
  advice: [text: string, node: number, place: number][];
}

type Column = "node" | "start" | "end" | "lastUse" | "bytes" | "count";
type Index = "role" | "device" | "name" | "place";
export type Sources = Pick<GraphUpdate, "frames" | "files" | "lines">;

export interface MemoryData {
  name: string;
  nodes: number;
  roles: string[];
  devices: Device[];
  backward: [start: number, end: number][];
  /** `node` is a difference from the row before, and the other ids from `node`. */
  buffers: Record<Column | Index, number[]>;
  names: [title: string, type: string][];
  places: [scope: string, frame: number][];
  graph?: GraphUpdate;
  /** An overview has these in place of the graph, and knows only the nodes in `moments`. */
  sources?: Sources;
  moments?: number[];
}

/** It is alive from the node `start` up to `end`. In an overview it may stand for `count`. */
export type Buffer = Record<Column | Index, number>;

export interface Group {
  key: number | string;
  bytes: number;
  members: Buffer[];
}

/** Largest first. */
export function groupBy(buffers: Buffer[], keyOf: (buffer: Buffer) => number | string) {
  const groups = new Map<number | string, Group>();
  for (const buffer of buffers) {
    const key = keyOf(buffer);
    const group = groups.get(key) ?? { key, bytes: 0, members: [] };
    group.bytes += buffer.bytes;
    group.members.push(buffer);
    groups.set(key, group);
  }
  return [...groups.values()].sort((a, b) => b.bytes - a.bytes);
}

/** The buffers of one device, and their bytes at each node. */
export class Timeline {
  readonly buffers: Buffer[] = [];
  readonly byRole: Float64Array[];
  /** Those that any buffer has. */
  readonly roles = new Set<number>();
  readonly total: Float64Array;

  constructor(
    readonly data: MemoryData,
    device: number,
  ) {
    const { buffers: columns, nodes } = data;
    this.byRole = data.roles.map(() => new Float64Array(nodes + 1));
    this.total = new Float64Array(nodes);
    for (let row = 0, node = 0; row < columns.node.length; row++) {
      node += columns.node[row];
      if (columns.device[row] !== device) continue;
      const buffer = {
        node,
        start: node + columns.start[row],
        end: node + columns.end[row],
        lastUse: node + columns.lastUse[row],
        bytes: columns.bytes[row],
        count: columns.count[row],
        role: columns.role[row],
        device,
        name: columns.name[row],
        place: columns.place[row],
      };
      this.buffers.push(buffer);
      this.roles.add(buffer.role);
      this.byRole[buffer.role][buffer.start] += buffer.bytes;
      this.byRole[buffer.role][buffer.end] -= buffer.bytes;
    }
    for (const live of this.byRole) {
      for (let node = 0; node < nodes; node++) {
        if (node) live[node] += live[node - 1];
        this.total[node] += live[node];
      }
    }
  }

  aliveAt(node: number): Buffer[] {
    return this.buffers.filter(({ start, end }) => start <= node && node < end);
  }

  /** The first node with the most bytes, from `start` up to `end`. */
  fullest(start: number, end: number): number {
    let best = start;
    for (let node = start; node < end; node++) if (this.total[node] > this.total[best]) best = node;
    return this.step(best, 0);
  }

  /** The moment that lies `by` after the one that holds at `node`. */
  step(node: number, by: number): number {
    const { moments, nodes } = this.data;
    const clamp = (index: number, length: number) => Math.max(0, Math.min(length - 1, index));
    if (!moments) return clamp(node + by, nodes);
    return moments[clamp(moments.findLastIndex((moment) => moment <= node) + by, moments.length)];
  }
}
