/** Pan and zoom of a `world` element inside a `viewport`. */

export interface Rect {
  x: number;
  y: number;
  width: number;
  height: number;
}

const SMALLEST_SCALE = 0.03;
const LARGEST_SCALE = 2.5;
const MARGIN = 24;
const DRAG_THRESHOLD = 4;
const GLIDE_MS = 200;

const clamp = (value: number, low: number, high: number) => Math.min(Math.max(value, low), high);

export class Camera {
  x = 0;
  y = 0;
  scale = 1;
  /** Whether the user has moved it, after which nothing should move it unasked. */
  moved = false;
  private pointers = new Map<number, { x: number; y: number }>();
  private dragging = false;
  private glide: Animation | null = null;

  /** Give `viewport` a tabindex: the wheel pans only while it has focus, and else scrolls the page. */
  constructor(
    private viewport: HTMLElement,
    private world: HTMLElement,
    private onMove: () => void = () => {},
  ) {
    Object.assign(viewport.style, { overflow: "clip", touchAction: "none" });
    Object.assign(world.style, { position: "absolute", left: 0, top: 0, transformOrigin: "0 0" });
    viewport.addEventListener("wheel", (event) => this.onWheel(event), { passive: false });
    viewport.addEventListener("pointerdown", (event) => this.onPress(event));
    viewport.addEventListener("pointermove", (event) => this.onDrag(event));
    for (const type of ["pointerup", "pointercancel"] as const) {
      viewport.addEventListener(type, (event) => this.pointers.delete(event.pointerId));
    }
    // The click that ends a drag is no click.
    viewport.addEventListener("click", (event) => this.dragging && event.stopPropagation(), true);
  }

  /** The part of the world that is on screen. */
  get visible(): Rect {
    const { scale, viewport } = this;
    const [width, height] = [viewport.clientWidth / scale, viewport.clientHeight / scale];
    return { x: -this.x / scale, y: -this.y / scale, width, height };
  }

  /** Equal for as long as it stands still. */
  get position(): string {
    return `${this.x} ${this.y} ${this.scale}`;
  }

  moveTo(x: number, y: number, scale = this.scale, smoothly = false): void {
    const from = this.world.style.transform;
    const to = `translate(${Math.round(x)}px, ${Math.round(y)}px) scale(${scale})`;
    Object.assign(this, { x, y, scale });
    this.world.style.transform = to;
    this.glide?.cancel();
    if (smoothly && from && !matchMedia("(prefers-reduced-motion: reduce)").matches) {
      const timing = { duration: GLIDE_MS, easing: "ease-out" };
      this.glide = this.world.animate({ transform: [from, to] }, timing);
    }
    this.onMove();
  }

  panBy(dx: number, dy: number): void {
    this.moved = true;
    this.moveTo(this.x + dx, this.y + dy);
  }

  /** Zooms about a point of the viewport, by default its centre. */
  zoomBy(factor: number, x = this.viewport.clientWidth / 2, y = this.viewport.clientHeight / 2) {
    const scale = clamp(this.scale * factor, SMALLEST_SCALE, LARGEST_SCALE);
    const ratio = scale / this.scale;
    this.moved = true;
    this.moveTo(x - (x - this.x) * ratio, y - (y - this.y) * ratio, scale);
  }

  centreOn(x: number, y: number, scale = this.scale, smoothly = false): void {
    const { clientWidth, clientHeight } = this.viewport;
    this.moveTo(clientWidth / 2 - x * scale, clientHeight / 2 - y * scale, scale, smoothly);
  }

  /** Centres on `rect`, but no further than leaves most of the screen filled with `bounds`. */
  centreWithin(rect: Rect, bounds: Rect, scale: number, smoothly: boolean): void {
    const centre = (middle: number, start: number, size: number, pixels: number) => {
      const fits = size * scale <= pixels - 2 * MARGIN;
      const reach = fits ? size / 2 : pixels / 4 / scale;
      return clamp(middle, start + reach, start + size - reach);
    };
    const { clientWidth, clientHeight } = this.viewport;
    const x = centre(rect.x + rect.width / 2, bounds.x, bounds.width, clientWidth);
    const y = centre(rect.y + rect.height / 2, bounds.y, bounds.height, clientHeight);
    this.centreOn(x, y, scale, smoothly);
  }

  /** The scale, at most 1, at which all of `rect` shows. */
  scaleFor(rect: Rect): number {
    const across = (this.viewport.clientWidth - 2 * MARGIN) / rect.width;
    const down = (this.viewport.clientHeight - 2 * MARGIN) / rect.height;
    return clamp(Math.min(across, down), SMALLEST_SCALE, 1);
  }

  /** Shows all of `rect`, or as much from its top as shows at the scale `smallest`. */
  fit(rect: Rect, smallest = SMALLEST_SCALE, smoothly = false): void {
    const scale = Math.max(this.scaleFor(rect), smallest);
    const height = Math.min(rect.height, (this.viewport.clientHeight - 2 * MARGIN) / scale);
    this.centreOn(rect.x + rect.width / 2, rect.y + height / 2, scale, smoothly);
  }

  /** Pans as little as brings `rect` into sight, or its top if it is too large. */
  reveal(rect: Rect, smoothly = true): void {
    const { scale, visible } = this;
    const margin = MARGIN / scale;
    const shift = (start: number, size: number, from: number, room: number) =>
      Math.min(start - margin, Math.max(from, start + size + margin - room));
    const x =
      rect.width + 2 * margin > visible.width
        ? rect.x + (rect.width - visible.width) / 2
        : shift(rect.x, rect.width, visible.x, visible.width);
    const y = shift(rect.y, rect.height, visible.y, visible.height);
    this.moveTo(-x * scale, -y * scale, scale, smoothly);
  }

  shows(rect: Rect): boolean {
    const { x, y, width, height } = this.visible;
    const across = rect.x >= x && rect.x + rect.width <= x + width;
    return across && rect.y >= y && rect.y + rect.height <= y + height;
  }

  private onWheel(event: WheelEvent): void {
    const zooming = event.ctrlKey || event.metaKey;
    const owned = this.viewport.matches(":focus-within, .jv-fill *, :fullscreen *");
    if (!zooming && !owned) return;
    event.preventDefault();
    const unit = event.deltaMode === WheelEvent.DOM_DELTA_PIXEL ? 1 : 16;
    const [dx, dy] = [event.deltaX * unit, event.deltaY * unit];
    if (zooming) this.zoomAt(Math.exp(-clamp(dy, -25, 25) / 110), event.clientX, event.clientY);
    else if (event.shiftKey) this.panBy(-dx - dy, 0);
    else this.panBy(-dx, -dy);
  }

  private zoomAt(factor: number, clientX: number, clientY: number): void {
    const { left, top } = this.viewport.getBoundingClientRect();
    this.zoomBy(factor, clientX - left, clientY - top);
  }

  private onPress(event: PointerEvent): void {
    this.dragging = false;
    if (event.button > 1) return;
    this.pointers.set(event.pointerId, { x: event.clientX, y: event.clientY });
  }

  private onDrag(event: PointerEvent): void {
    if (!event.buttons) this.pointers.delete(event.pointerId);
    const last = this.pointers.get(event.pointerId);
    if (!last) return;
    const now = { x: event.clientX, y: event.clientY };
    if (!this.dragging && Math.hypot(now.x - last.x, now.y - last.y) < DRAG_THRESHOLD) return;
    this.dragging = true;
    this.viewport.setPointerCapture(event.pointerId);
    const other = [...this.pointers.values()].find((pointer) => pointer !== last);
    this.pointers.set(event.pointerId, now);
    if (!other) return this.panBy(now.x - last.x, now.y - last.y);
    const spread = (point: typeof now) => Math.hypot(point.x - other.x, point.y - other.y) || 1;
    this.zoomAt(spread(now) / spread(last), other.x, other.y);
  }
}
