/** What is alive at one moment: scopes, largest first, each with its lines. */
import { type Child, fill, h, icon } from "../base/dom";
import { formatBytes, formatInteger, plural } from "../base/format";
import { type Buffer, type Group, groupBy, type MemoryData } from "./data";
import type { Places } from "./places";

const FIRST_SCOPES = 40;
const MOST_LINES = 40;
/** This many of the largest scopes are open until the user says otherwise. */
const OPEN_SCOPES = 3;

export type Target = "Graph" | "Source";
type Pick = (nodes: number[], place: number, target: Target) => void;

export class AliveList {
  readonly element = h("div.jv-alive", { "aria-label": "Alive", role: "group" });
  private opened = new Map<string, boolean>();
  private selection = new Set<number>();
  private buffers: Buffer[] = [];
  private moment = 0;
  private most = FIRST_SCOPES;

  constructor(
    private data: MemoryData,
    private places: Places,
    private onPick: Pick,
  ) {}

  show(buffers: Buffer[], moment: number): void {
    this.buffers = buffers;
    this.moment = moment;
    this.most = FIRST_SCOPES;
    this.draw();
  }

  select(nodes: number[]): void {
    this.selection = new Set(nodes);
    this.draw();
  }

  private draw(): void {
    const scopes = groupBy(this.buffers, ({ place }) => this.places.scopeOf(place));
    const rest = scopes.slice(this.most);
    const onclick = () => {
      this.most *= 4;
      this.draw();
    };
    const { scrollTop } = this.element;
    fill(
      this.element,
      scopes.slice(0, this.most).map((scope, rank) => this.scope(scope, rank, scopes[0].bytes)),
      rest.length > 0 && h("button.jv-link", { onclick }, remainder(rest, "scope")),
      !scopes.length && h("p.jv-muted", "Nothing is alive here."),
    );
    this.element.scrollTop = scrollTop;
  }

  private scope({ key, bytes, members }: Group, rank: number, largest: number): Child {
    const path = String(key);
    const isOpen = this.opened.get(path) ?? rank < OPEN_SCOPES;
    const onclick = () => {
      this.opened.set(path, !isOpen);
      this.draw();
    };
    const shares = groupBy(members, ({ role }) => role).map((role) =>
      h(`span.jv-role-${role.key}`, { style: `width: ${(100 * role.bytes) / largest}%` }),
    );
    const lines = isOpen
      ? groupBy(members, ({ place, role, name }) => `${this.places.lineOf(place)} ${role} ${name}`)
      : [];
    return [
      h(
        "button.jv-alive-scope",
        { onclick, "aria-expanded": String(isOpen), title: path },
        icon(isOpen ? "down" : "right"),
        h("span.jv-clip", path || this.data.name),
        h("span.jv-alive-bar", shares),
        h("span.jv-alive-bytes", formatBytes(bytes)),
      ),
      lines.slice(0, MOST_LINES).map((line) => this.line(line)),
      lines.length > MOST_LINES &&
        h("div.jv-alive-line.jv-muted", remainder(lines.slice(MOST_LINES), "line")),
    ];
  }

  private line({ bytes, members }: Group): HTMLElement {
    const { places, data } = this;
    const [{ place, role, name }] = members;
    const [title, type] = data.names[name];
    const nodes = members.map(({ node }) => node);
    const count = members.reduce((sum, buffer) => sum + buffer.count, 0);
    const lastUse = members.reduce((last, buffer) => Math.max(last, buffer.lastUse), -1);
    const isSpent = !data.moments && lastUse >= 0 && lastUse < this.moment;
    const use = isSpent ? `, last used ${plural(this.moment - lastUse, "op")} ago` : "";
    const pick = (target: Target) => () => this.onPick(nodes, place, target);
    return h(
      "div.jv-alive-line",
      { class: nodes.some((node) => this.selection.has(node)) ? "jv-selected" : "" },
      { title: `${title}: ${data.roles[role]}${use}` },
      h(`span.jv-memory-swatch.jv-role-${role}`, { role: "img", "aria-label": data.roles[role] }),
      h("button.jv-link.jv-clip", { onclick: pick(data.graph ? "Graph" : "Source") }, title),
      h("span.jv-muted.jv-clip.jv-alive-type", count > 1 && `${formatInteger(count)} × `, type),
      h(
        "button.jv-link.jv-clip",
        { onclick: pick("Source"), title: places.textOf(place), hidden: !places.lineOf(place) },
        places.lineOf(place),
      ),
      h("span.jv-alive-bytes", formatBytes(bytes)),
    );
  }
}

function remainder(groups: Group[], noun: string): string {
  const bytes = groups.reduce((sum, group) => sum + group.bytes, 0);
  return `${formatBytes(bytes)} in ${plural(groups.length, `more ${noun}`)}`;
}
