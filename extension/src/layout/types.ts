export interface Point {
  x: number;
  y: number;
  /** How a route gets here. By default it leaves and arrives upright. "Down" may be up. */
  turn?: "across" | "down-across" | "across-down";
  /** There is room for the wire's label here. */
  label?: "above" | "beside";
}

export interface Box {
  width: number;
  height: number;
  /** Room to keep free on the right, for a label. */
  overhang?: number;
  /** Keeps it in the first row that it can have, with its like in this order, from 1. */
  abreast?: number;
  /** A port, which sits on the top or bottom border of the whole drawing. */
  pin?: "top" | "bottom";
}

/** Where a wire meets a box: `offset` from its centre, or wherever suits if that is absent. */
export interface Terminal {
  box: number;
  offset?: number;
}

/** One source and all that read it. They share a trunk. Every target comes after its source. */
export interface Net {
  source: Terminal;
  targets: Terminal[];
  /** A net that should not decide what lines up. */
  faint?: boolean;
  /** The width of a label to make room for, where the trunk first passes a row. */
  label?: number;
}

/** Where a row of boxes bends into a U. All are indices of boxes. */
export interface Bend {
  /** The last box of the left side and the first of the right. At most one lies between. */
  down: number;
  up: number;
  /** The two ends of each skip, outermost first. */
  levels: [number, number][];
  /** Outer ones first. None reaches round the bend. */
  bands: Band[];
}

/** A frame around a stretch of boxes. */
export interface Band {
  first: number;
  last: number;
  /** The width of its title. */
  title: number;
}

export interface Layout {
  width: number;
  height: number;
  /** The top left corner of each box. */
  corners: Point[];
  /** For each net, the route to each target. */
  routes: Point[][][];
  /** The frame of each band. */
  frames?: (Point & Box)[];
}

/** A box, or the point where a trunk crosses a row. */
export interface Vertex {
  box: Box | null;
  row: number;
  /** Its place in the row, from the left. */
  place: number;
  /** Room to keep free on its right. */
  overhang: number;
  /** Of its centre. */
  x: number;
  above: Link[];
  below: Link[];
}

/** A piece of wire between neighbouring rows. */
export interface Link {
  from: Vertex;
  to: Vertex;
  fromOffset: number;
  toOffset: number;
  /** Whether it may meet its box anywhere. */
  free: boolean;
  faint: boolean;
}
