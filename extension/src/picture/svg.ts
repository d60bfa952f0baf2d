/** A scene as a standalone SVG file, in the light theme. The numbers here follow graph.css. */
import type { Category } from "../graph/categories";
import { type Face, HEADER_HEIGHT, ROW_HEIGHT, titleFont } from "../graph/faces";
import type { Scene, Shape } from "../graph/scene";
import { fontFamily, textWidth } from "../graph/text";
import { pathOf } from "../layout";

const MARGIN = 12;
const [INK, MUTED, WIRE, LINE] = ["#222222", "#666666", "#9b9b9b", "#d6d6d6"];
const HUES: Record<Category, string> = {
  product: "#3d7be0",
  attention: "#9061e8",
  norm: "#2aa36b",
  activation: "#e57a38",
  reduction: "#1ba3b8",
  index: "#cf6ba5",
  arithmetic: "#b39b3c",
  shape: "#aab0b8",
};
/** By a face's form or a badge's tone. */
const ALERTS: Record<string, string> = {
  failed: "#e5484d",
  guard: "#d98a0b",
  escape: "#d6409f",
  backward: "#9061e8",
  "jv-bad": "#e5484d",
  "jv-warn": "#d98a0b",
  "jv-escape": "#d6409f",
};
const PILLS = ["input", "result", "constant"];

type Attributes = Record<string, string | number | false>;

/** XML has no way to write control characters and lone surrogates. */
const escaped = (text: string) =>
  text
    .replace(/[\p{Cc}\p{Cs}\ufffe\uffff]/gu, " ")
    .replace(/[&<>"]/g, (letter) => `&#${letter.charCodeAt(0)};`);

function tag(name: string, attributes: Attributes, markup = ""): string {
  const written = Object.entries(attributes).map(([key, value]) => {
    if (value === false) return "";
    return ` ${key}="${typeof value === "number" ? Math.round(value * 10) / 10 : escaped(value)}"`;
  });
  return `<${name}${written.join("")}${markup ? `>${markup}</${name}>` : "/>"}`;
}

/** `share` of a colour on white. */
function tint(colour: string, share: number): string {
  const mixed = (pair: string) => Math.round(255 - (255 - parseInt(pair, 16)) * share);
  return colour.replace(/\w\w/g, (pair) => mixed(pair).toString(16).padStart(2, "0"));
}

function clipped(words: string, font: string, room: number): string {
  if (textWidth(words, font) <= room + 1) return words;
  const letters = [...words].slice(0, Math.max(0, room));
  while (letters.length && textWidth(`${letters.join("")}…`, font) > room) letters.pop();
  return letters.length ? `${letters.join("")}…` : "";
}

function text(words: string, x: number, y: number, font: string, more: Attributes = {}): string {
  const size = Number(/(\d+)px/.exec(font)?.[1]);
  const looks = { "font-size": size, "font-weight": font.startsWith("600") && "bold" };
  return words && tag("text", { x, y, ...looks, ...more }, escaped(words));
}

function header({ face, x, y, width, inside }: Shape): string[] {
  const pieces: [words: string, font: string, fill: string | false][] = [
    [face.variable && `${face.variable} =`, "600 12px", false],
    [face.title, titleFont(face), false],
    [face.aside, "11px", MUTED],
  ];
  const badgeWidth = (words: string) => textWidth(words, "600 10px") + 12;
  const badges = face.badges.reduce((sum, badge) => sum + badgeWidth(badge.text) + 6, 0);
  const whole = pieces.reduce(
    (sum, [words, font]) => sum + (words ? textWidth(words, font) + 6 : 0),
    badges - 6,
  );
  const isCentred = !inside && !face.rows.length;
  let left = x + Math.max(10, isCentred ? (width - whole) / 2 : 0);
  const drawn = pieces.map(([words, font, fill]) => {
    const shown = clipped(words, font, x + width - 10 - badges - left);
    const start = left;
    if (shown)
      left +=
        textWidth(shown, font) + (fill === false && font === "600 12px" && face.variable ? 4 : 6);
    return text(shown, start, y + 17, font, { fill });
  });
  for (const { text: words, tone } of face.badges) {
    const [alert, width] = [ALERTS[tone] ?? MUTED, badgeWidth(words)];
    const [fill, ink] = tone === "jv-times" ? [INK, "#ffffff"] : [tint(alert, 0.13), alert];
    const looks = { fill: ink, "text-anchor": "middle" };
    drawn.push(tag("rect", { x: left, y: y + 6, width, height: 14, rx: 7, fill }));
    drawn.push(text(words, left + width / 2, y + 16.5, "600 10px", looks));
    left += width + 6;
  }
  return drawn;
}

function body({ face, x, y, width, height }: Shape): string[] {
  let line = y + HEADER_HEIGHT - (face.shares.length ? 9 : 6);
  const drawn: string[] = [];
  if (face.detail) {
    const words = clipped(face.detail, "10px", width - 20);
    const looks = { fill: MUTED, "text-anchor": "middle" };
    drawn.push(text(words, x + width / 2, (line += ROW_HEIGHT), "10px", looks));
  }
  for (const { name, shape } of face.rows) {
    const words = clipped(name, "10px", width - 28 - textWidth(shape, "10px"));
    drawn.push(text(words, x + 10, (line += ROW_HEIGHT), "10px", { fill: MUTED }));
    drawn.push(text(shape, x + width - 10, line, "10px", { fill: MUTED, "text-anchor": "end" }));
  }
  const total = face.shares.reduce((sum, [, ops]) => sum + ops, 0);
  let left = x + 10;
  for (const [category, ops] of face.shares) {
    const share = ((width - 20) * ops) / total;
    const fill = tint(HUES[category], category === "shape" ? 0.4 : 0.75);
    drawn.push(tag("rect", { x: left, y: y + height - 8, width: share, height: 3, fill }));
    left += share;
  }
  return drawn;
}

function coloursOf({ form, category, shares }: Face): { fill: string; stroke: string } {
  if (PILLS.includes(form)) return { fill: "#e9e9e9", stroke: "#e9e9e9" };
  if (form === "guard" || form === "escape") return { fill: "#ffffff", stroke: ALERTS[form] };
  const hue = ALERTS[form] ?? (category && !shares.length && HUES[category]);
  if (!hue) return { fill: "#ffffff", stroke: "#ababab" };
  return { fill: tint(hue, shares.length ? 0.06 : 0.19), stroke: tint(hue, 0.58) };
}

function box(shape: Shape): string {
  const { face, x, y, width, height } = shape;
  const dashes = (face.form === "guard" || face.form === "escape") && "4 3";
  const looks = { rx: PILLS.includes(face.form) ? 13 : 7, ...coloursOf(face) };
  const sheets = (face.form === "repeat" ? [2, 1, 0] : [0]).map((behind) => {
    const place = { x: x + 3 * behind, y: y + 2 * behind, width, height };
    return tag("rect", {
      class: !behind && "outline",
      ...place,
      ...looks,
      "stroke-dasharray": dashes,
    });
  });
  return tag("g", { class: "box" }, [...sheets, ...header(shape), ...body(shape)].join(""));
}

function frame(shape: Shape): string {
  const { item, x, y, width, height, depth } = shape;
  const isScope = item.kind === "scope";
  const looks = { fill: depth % 2 ? "#f5f5f5" : "#fcfcfc", stroke: isScope ? LINE : "#bdbdbd" };
  const dashes = { "stroke-dasharray": !isScope && "4 3" };
  const outline = tag("rect", {
    class: "outline",
    x,
    y,
    width,
    height,
    rx: 10,
    ...looks,
    ...dashes,
  });
  return tag("g", { class: "frame" }, outline + header(shape).join(""));
}

export function svgOf(scene: Scene): string {
  const [width, height] = [scene.width + 2 * MARGIN, scene.height + 2 * MARGIN].map(Math.ceil);
  const wires = scene.edges.map(({ points, kind }) =>
    tag("path", {
      d: pathOf(points).replace(/(\.\d)\d+/g, "$1"),
      stroke: kind === "saved" && LINE,
      "stroke-dasharray": kind === "write" && "4 3",
    }),
  );
  const returns = scene.returns.map((points) => tag("path", { d: pathOf(points) }));
  const pen = { fill: "none", stroke: WIRE, "stroke-width": 1.2 };
  const labels = scene.labels.map(({ text: words, x, y, centred }) =>
    text(words, x, y, "10px", { "text-anchor": centred && "middle" }),
  );
  const layers = [
    tag("rect", { x: -MARGIN, y: -MARGIN, width, height, fill: "#ffffff" }),
    ...scene.frames.map(frame),
    tag("g", { class: "wires", ...pen }, wires.join("\n")),
    tag("g", pen, returns.join("\n")),
    tag("g", { class: "labels", fill: MUTED }, labels.join("\n")),
    ...scene.boxes.map(box),
  ];
  const page = { width, height, viewBox: `${-MARGIN} ${-MARGIN} ${width} ${height}` };
  const looks = { "font-family": fontFamily(), fill: INK };
  const attributes = { xmlns: "http://www.w3.org/2000/svg", ...page, ...looks };
  return `${tag("svg", attributes, `\n${layers.join("\n")}\n`)}\n`;
}
