/** Lays out what is open, one group at a time from the inside out, and wires it up. */
import type { Rect } from "../base/camera";
import { layOut, layOutBent } from "../layout";
import type { Box, Layout, Point, Terminal } from "../layout";
import { type Face, faceOf, frameTitleWidth, HEADER_HEIGHT, sizeOf } from "./faces";
import { findHourglass, type Hourglass } from "./hourglass";
import type { Item } from "./item";
import type { Outline } from "./outline";
import { carriedBy } from "./statements";
import { textWidth } from "./text";
import { collectEdges, type Edge, labelOf, type Strand } from "./wiring";

const PADDING = 14;
/** How far the sheets behind a repeat's box stick out, and a loop's arrow beyond them. */
const SHEETS = 6;
const RETURN_REACH = 18;
const SKIP_SPACING = 12;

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
  /** Of a loop's box, the variables that go round. Null if nothing does. */
  carried: string | null;
}

/** How the values of one box pass through an open group. Null is the group's own border. */
interface Passage {
  index: number;
  from: Shape | null;
  to: Map<Shape | null, number>;
  faint: boolean;
  /** The shape of a skip, in the group where that turns towards its reader. */
  label: string;
  /** Where it crosses the border, from the group's centre. */
  port: number;
}

interface Inside {
  children: Shape[];
  passages: Map<Strand, Passage>;
  /** Set if it is drawn as a U. */
  hourglass?: Hourglass;
  /** Whether it lies within a U, which lays out its boxes. */
  isBand?: boolean;
  layout?: Layout;
  /** Of the layout, within the frame. */
  origin: Point;
}

/** The shape of what a wire carries. `y` is its baseline. */
export interface Label {
  x: number;
  y: number;
  text: string;
  centred: boolean;
}

export interface Scene extends Rect {
  /** Outer ones first. The root is not among them. */
  frames: Shape[];
  /** In running order. */
  boxes: Shape[];
  edges: Edge[];
  labels: Label[];
  /** The arrows of loops. */
  returns: Point[][];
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
      carried: open ? null : carriedBy(item, outline),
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

/** Each box is labelled with the largest thing that it gives its nearest reader. */
function labelBoxes({ graph }: Outline, edges: Edge[]): void {
  const isData = (edge: Edge) => Number(edge.kind === "data");
  for (const edge of edges.toSorted((a, b) => isData(b) - isData(a))) {
    if (edge.strand.skip || edge.from.parent?.inside?.hourglass) continue;
    edge.from.label ||= labelOf(graph, edge);
  }
}

/** In a U, the boxes of all open groups are laid out as one row, and the frames go round them. */
function bend({ graph }: Outline, group: Shape, inside: Inside, edges: Edge[]): void {
  const hourglass = findHourglass(graph, group, edges);
  if (!hourglass) return;
  Object.assign(inside, { hourglass, children: hourglass.stages });
  for (const frame of hourglass.frames) (frame.inside as Inside).isBand = true;
  hourglass.stages.forEach((stage, index) =>
    Object.assign(stage, { parent: group, depth: group.depth + 1, index }),
  );
}

/** The arrow from a loop's box back into it. */
function returnOf({ x, y, width, height }: Shape): Point[] {
  const right = x + width + SHEETS;
  return [
    { x: right, y: y + height - 8 },
    { x: right + RETURN_REACH, y: y + height / 2, turn: "across-down" },
    { x: right - 3, y: y + 8, turn: "down-across" },
  ];
}

function labelsOf({ graph }: Outline, boxes: Shape[], edges: Edge[]): Label[] {
  const labels = new Map<string, Label>();
  const add = (label: Label) => label.text && labels.set(`${label.x} ${label.y}`, label);
  for (const { x, y, width, height, label: text, carried, face } of boxes) {
    const beside = x + width + SHEETS + RETURN_REACH + 5;
    add({ x: beside, y: y + height / 2 + 4, text: carried ?? "", centred: false });
    add({
      x: x + width / 2 + 5,
      y: y + height + (face.form === "repeat" ? 15 : 13),
      text,
      centred: false,
    });
  }
  for (const edge of edges) {
    for (const { x, y, label } of edge.points.filter((point) => point.label)) {
      const centred = label === "above";
      add({ x: centred ? x : x + 5, y: centred ? y - 5 : y, text: labelOf(graph, edge), centred });
    }
  }
  return [...labels.values()];
}

type Leg = [group: Shape, passage: Passage, target: number];

/** An edge's way: out of the groups around its source, across, and into those around its end. */
function legsOf(edge: Edge, label: string): Leg[] {
  const leg = (group: Shape, from: Shape | null, to: Shape | null): Leg => {
    const { passages } = group.inside as Inside;
    let passage = passages.get(edge.strand);
    if (!passage) {
      passage = { index: passages.size, from, to: new Map(), faint: true, label: "", port: 0 };
      passages.set(edge.strand, passage);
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
  const across = leg(from.parent as Shape, from, to);
  if (edge.strand.skip) across[1].label = label;
  return [...outwards, across, ...inwards.reverse()];
}

function arrange(group: Shape, inside: Inside): void {
  const boxes: Box[] = inside.children.map(({ width, height, label, carried, item, index }) => {
    const under = label ? textWidth(label, "10px") + 4 - width / 2 : 0;
    const beside = carried === null ? 0 : SHEETS + RETURN_REACH + 5 + textWidth(carried, "10px");
    const abreast =
      group.item.role === "branches" && (item.levels || item.role === "pass") ? index + 1 : 0;
    return { width, height, overhang: Math.max(under, beside), abreast };
  });
  const ports = new Map<Passage, number>();
  const nets = [...inside.passages].map(([source, passage]) => {
    const terminal = (child: Shape | null, pin: Box["pin"]): Terminal => {
      if (child) return { box: child.index, offset: child.inside?.passages.get(source)?.port };
      ports.set(passage, boxes.length);
      return { box: boxes.push({ width: 0, height: 0, pin }) - 1 };
    };
    const targets = [...passage.to.keys()].map((child) => terminal(child, "bottom"));
    const start = terminal(passage.from, "top");
    if (source.skip && passage.from === source.from) {
      start.offset = -source.skip * Math.min(SKIP_SPACING, source.from.width / 14);
    }
    const label = passage.label ? textWidth(passage.label, "10px") + 4 : 0;
    return { source: start, targets, faint: passage.faint, label };
  });
  const { hourglass } = inside;
  const layout = hourglass ? layOutBent(boxes, nets, hourglass.bend) : layOut(boxes, nets);
  inside.layout = layout;
  if (!group.parent) {
    Object.assign(group, { width: layout.width, height: layout.height });
    return;
  }
  // Wires come in to the right of the title, never through it.
  const header = frameTitleWidth(group.face);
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
  for (const shape of shapes) {
    if (shape.inside && !shape.inside.isBand) bend(outline, shape, shape.inside, edges);
  }
  labelBoxes(outline, edges);
  const ways = edges.map((edge) => legsOf(edge, labelOf(outline.graph, edge)));
  for (const shape of [...shapes].reverse()) {
    if (shape.inside && !shape.inside.isBand) arrange(shape, shape.inside);
  }

  const within = (group: Shape, point: Point): Point => {
    const { origin } = group.inside as Inside;
    return { ...point, x: group.x + origin.x + point.x, y: group.y + origin.y + point.y };
  };
  for (const shape of shapes) {
    const { parent, inside, index } = shape;
    const corner = !inside?.isBand && parent?.inside?.layout?.corners[index];
    if (parent && corner) Object.assign(shape, within(parent, corner));
    inside?.layout?.frames?.forEach((rect, at) =>
      Object.assign(inside.hourglass?.frames[at] as Shape, within(shape, rect)),
    );
  }
  edges.forEach((edge, index) => {
    edge.points = ways[index].flatMap(([group, passage, target]) =>
      (group.inside?.layout?.routes[passage.index][target] ?? []).map((at) => within(group, at)),
    );
  });
  return {
    ...{ x: 0, y: 0, width: root.width, height: root.height, boxes, edges },
    returns: boxes.filter(({ carried }) => carried !== null).map(returnOf),
    labels: labelsOf(outline, boxes, edges),
    frames: shapes.filter((shape) => shape.inside && shape.parent),
    shapes: new Map(shapes.map((shape) => [shape.item.key, shape])),
  };
}
