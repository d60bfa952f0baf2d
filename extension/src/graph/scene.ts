/** Lays out what is open, one group at a time from the inside out, and wires it up. */
import type { Rect } from "../base/camera";
import { type Box, type Layout, layOut, type Point, type Terminal } from "../layout";
import { shapeText } from "./data";
import { type Face, faceOf, HEADER_HEIGHT, headerWidth, sizeOf, textWidth } from "./faces";
import type { Item } from "./item";
import type { Outline } from "./outline";

const PADDING = 14;
const WIDEST_HEADER = 300;
const MOST_PLAIN_RESULTS = 3;

/** A box, or the frame of an open group. */
export interface Shape extends Rect {
  item: Item;
  face: Face;
  parent: Shape | null;
  depth: number;
  /** Its place among its parent's children. */
  index: number;
  inside: Inside | null;
  /** The shape of what it gives, written under it. */
  label: string;
}

/** All that flows from one box to another. */
export interface Edge {
  from: Shape;
  to: Shape;
  /** Node ids, in pairs: a source, then its reader, or -1 for a result. */
  pairs: number[];
  types: Set<number>;
  /** `saved` is put by for the backward pass or a cache. `write` orders a read after a write. */
  kind: "data" | "saved" | "write";
  points: Point[];
}

/** How the values of one box pass through an open group. Null is the group's own border. */
interface Passage {
  index: number;
  from: Shape | null;
  to: Map<Shape | null, number>;
  faint: boolean;
  /** Where it crosses the border, from the group's centre. */
  port: number;
}

interface Inside {
  children: Shape[];
  passages: Map<Shape, Passage>;
  layout?: Layout;
  /** Of the layout, within the frame. */
  origin: Point;
}

export interface Scene extends Rect {
  /** Outer ones first. The root is not among them. */
  frames: Shape[];
  /** In running order. */
  boxes: Shape[];
  edges: Edge[];
  shapes: Map<Item["key"], Shape>;
}

function collectShapes(outline: Outline, isOpen: (item: Item) => boolean): Shape[] {
  const shapes: Shape[] = [];
  const pending: [Item, Shape | null][] = [[outline.root, null]];
  for (let next = pending.pop(); next; next = pending.pop()) {
    const [item, parent] = next;
    const open = isOpen(item);
    const face = faceOf(outline, item, open);
    const shape: Shape = {
      ...{ item, face, parent, x: 0, y: 0, label: "", ...sizeOf(face, item.isGroup) },
      depth: parent ? parent.depth + 1 : 0,
      index: parent?.inside?.children.length ?? 0,
      inside: open ? { children: [], passages: new Map(), origin: { x: 0, y: 0 } } : null,
    };
    parent?.inside?.children.push(shape);
    shapes.push(shape);
    if (open)
      for (const child of [...outline.children(item)].reverse()) pending.push([child, shape]);
  }
  return shapes;
}

function collectEdges(outline: Outline, boxes: Shape[]): Edge[] {
  const { graph, order, position, absorbed } = outline;
  const owner = new Int32Array(outline.root.end);
  boxes.forEach(({ item }, index) => owner.fill(index, item.start, item.end));
  const edges = new Map<number, Edge>();
  const join = (source: number, reader: number, at: number, type: number | undefined) => {
    const [from, to] = [owner[position[source]], owner[at]];
    const key = from * boxes.length + to;
    let edge = edges.get(key);
    if (!edge) {
      edge = {
        from: boxes[from],
        to: boxes[to],
        pairs: [],
        types: new Set(),
        kind: "write",
        points: [],
      };
      edges.set(key, edge);
    }
    edge.pairs.push(source, reader);
    if (type === undefined) return;
    edge.types.add(type);
    const saved =
      reader < 0
        ? graph.results[boxes[to].item.node][1].length > MOST_PLAIN_RESULTS
        : graph.callOf(source).stage < graph.callOf(reader).stage;
    if (edge.kind !== "data") edge.kind = saved ? "saved" : "data";
  };
  order.forEach((node, at) => {
    const first = graph.linkStart[node];
    for (let link = first; link < graph.linkStart[node + 1]; link++) {
      const source = graph.links[link];
      if (absorbed[source] || position[source] < 0 || owner[position[source]] === owner[at])
        continue;
      join(source, node, at, graph.callOf(node).operands[link - first]?.[1]);
    }
  });
  for (const { item } of boxes.filter((box) => box.item.kind === "result")) {
    for (const [node, type] of graph.results[item.node][1]) {
      if (position[node] >= 0) join(node, -1, item.start, type);
    }
  }
  return [...edges.values()];
}

/** Each box is labelled with the largest thing that it gives its nearest reader. */
function labelBoxes({ graph }: Outline, edges: Edge[]): void {
  const isData = (edge: Edge) => Number(edge.kind === "data");
  for (const { from, types } of edges.toSorted((a, b) => isData(b) - isData(a))) {
    if (from.label || !types.size) continue;
    const given = [...types].map((type) => graph.types[type]);
    from.label = shapeText(given.reduce((a, b) => (b.size >= a.size ? b : a)));
  }
}

type Leg = [group: Shape, passage: Passage, target: number];

/** An edge's way: out of the groups around its source, across, and into those around its end. */
function legsOf(edge: Edge): Leg[] {
  const leg = (group: Shape, from: Shape | null, to: Shape | null): Leg => {
    const { passages } = group.inside as Inside;
    let passage = passages.get(edge.from);
    if (!passage) {
      passage = { index: passages.size, from, to: new Map(), faint: true, port: 0 };
      passages.set(edge.from, passage);
    }
    passage.faint &&= edge.kind !== "data";
    if (!passage.to.has(to)) passage.to.set(to, passage.to.size);
    return [group, passage, passage.to.get(to) ?? 0];
  };
  const [outwards, inwards]: Leg[][] = [[], []];
  let { from, to } = edge;
  while (from.parent && to.parent && from.parent !== to.parent) {
    if (from.depth >= to.depth) {
      outwards.push(leg(from.parent, from, null));
      from = from.parent;
    } else {
      inwards.push(leg(to.parent, null, to));
      to = to.parent;
    }
  }
  return [...outwards, leg(from.parent as Shape, from, to), ...inwards.reverse()];
}

function arrange(group: Shape, inside: Inside): void {
  const boxes: Box[] = inside.children.map(({ width, height, label }) => {
    const overhang = label ? Math.max(0, textWidth(label, "10px") + 4 - width / 2) : 0;
    return { width, height, overhang };
  });
  const ports = new Map<Passage, number>();
  const nets = [...inside.passages].map(([source, passage]) => {
    const terminal = (child: Shape | null, pin: Box["pin"]): Terminal => {
      if (child) return { box: child.index, offset: child.inside?.passages.get(source)?.port };
      ports.set(passage, boxes.length);
      return { box: boxes.push({ width: 0, height: 0, pin }) - 1 };
    };
    const targets = [...passage.to.keys()].map((child) => terminal(child, "bottom"));
    return { source: terminal(passage.from, "top"), targets, faint: passage.faint };
  });
  const layout = (inside.layout = layOut(boxes, nets));
  if (!group.parent) {
    Object.assign(group, { width: layout.width, height: layout.height });
    return;
  }
  // Wires come in to the right of the title, never through it.
  const header = Math.min(headerWidth(group.face, true), WIDEST_HEADER);
  const entries = layout.corners.filter((_, index) => boxes[index].pin === "top");
  const firstEntry = entries.reduce((least, { x }) => Math.min(least, x), Infinity);
  const hasExit = boxes.some((box) => box.pin === "bottom");
  inside.origin = {
    x: Math.max(PADDING, header - firstEntry),
    y: HEADER_HEIGHT - (entries.length ? 8 : -4),
  };
  group.width = 2 * Math.ceil(Math.max(inside.origin.x + layout.width + PADDING, header) / 2);
  group.height = inside.origin.y + layout.height + (hasExit ? 0 : PADDING);
  for (const [passage, box] of ports) {
    passage.port = inside.origin.x + layout.corners[box].x - group.width / 2;
  }
}

export function buildScene(outline: Outline, isOpen: (item: Item) => boolean): Scene {
  const shapes = collectShapes(outline, isOpen);
  const [root] = shapes;
  const boxes = shapes.filter((shape) => !shape.inside);
  const edges = collectEdges(outline, boxes);
  labelBoxes(outline, edges);
  const ways = edges.map(legsOf);
  for (const shape of [...shapes].reverse()) if (shape.inside) arrange(shape, shape.inside);

  const within = (group: Shape, { x, y }: Point): Point => {
    const { origin } = group.inside as Inside;
    return { x: group.x + origin.x + x, y: group.y + origin.y + y };
  };
  for (const shape of shapes) {
    const corner = shape.parent?.inside?.layout?.corners[shape.index];
    if (shape.parent && corner) Object.assign(shape, within(shape.parent, corner));
  }
  edges.forEach((edge, index) => {
    edge.points = ways[index].flatMap(([group, passage, target]) =>
      (group.inside?.layout?.routes[passage.index][target] ?? []).map((at) => within(group, at)),
    );
  });
  return {
    ...{ x: 0, y: 0, width: root.width, height: root.height, boxes, edges },
    frames: shapes.filter((shape) => shape.inside && shape.parent),
    shapes: new Map(shapes.map((shape) => [shape.item.key, shape])),
  };
}
