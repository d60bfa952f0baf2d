export interface Point {
  x: number;
  y: number;
}

export interface Box {
  width: number;
  height: number;
  /** Room to keep free on the right, for a label. */
  overhang?: number;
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
}

export interface Layout {
  width: number;
  height: number;
  /** The top left corner of each box. */
  corners: Point[];
  /** For each net, the route to each target. */
  routes: Point[][][];
}

/** A box, or the point where a trunk crosses a row. */
export interface Vertex {
  box: Box | null;
  row: number;
  /** Its place in the row, from the left. */
  place: number;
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
