import type { Camera, Rect } from "../base/camera";
import { fill, svg } from "../base/dom";
import type { Item } from "./item";
import type { Scene } from "./scene";

const LARGEST = { width: 110, height: 140 };
const NARROWEST = 44;

const attributesOf = ({ x, y, width, height }: Rect) => ({ x, y, width, height });

/** The whole drawing in small, shown while part of it is out of sight. Dragging on it pans. */
export class Minimap {
  private shapes = svg("g");
  private window = svg("rect.jv-window");
  readonly element = svg(
    "svg.jv-minimap",
    { preserveAspectRatio: "none" },
    this.shapes,
    this.window,
  );
  private scene: Scene | null = null;

  constructor(private camera: Camera) {
    const pan = (event: PointerEvent) => {
      if (!event.buttons || !this.scene) return;
      this.element.setPointerCapture(event.pointerId);
      const { left, top, width, height } = this.element.getBoundingClientRect();
      const [across, down] = [(event.clientX - left) / width, (event.clientY - top) / height];
      camera.moved = true;
      camera.centreOn(across * this.scene.width, down * this.scene.height);
    };
    this.element.addEventListener("pointerdown", pan);
    this.element.addEventListener("pointermove", (event) => {
      if (this.element.hasPointerCapture(event.pointerId)) pan(event);
    });
  }

  draw(scene: Scene, current: Item | null): void {
    this.scene = scene;
    const scale = Math.min(LARGEST.width / scene.width, LARGEST.height / scene.height);
    this.element.setAttribute("viewBox", `0 0 ${scene.width} ${scene.height}`);
    this.element.style.width = `${Math.max(scene.width * scale, NARROWEST)}px`;
    this.element.style.height = `${Math.max(scene.height * scale, NARROWEST)}px`;
    const rectangles = [...scene.frames, ...scene.boxes].map((shape) =>
      svg("rect", attributesOf(shape), {
        class: `${shape.inside ? "jv-hollow" : ""} ${shape.item === current ? "jv-current" : ""}`,
        "data-category": shape.face.category ?? "",
      }),
    );
    fill(this.shapes, rectangles);
    this.follow();
  }

  follow(): void {
    const needed = !!this.scene?.boxes.length && !this.camera.shows(this.scene);
    this.element.style.display = needed ? "" : "none";
    for (const [name, value] of Object.entries(this.camera.visible)) {
      this.window.setAttribute(name, String(value));
    }
  }
}
