/** Which groups are open. The user's choices outlast the outlines of a growing graph. */
import type { Item } from "./item";
import { openAtFirst } from "./opening";
import type { Outline } from "./outline";

const MOST_BOXES_AT_ONCE = 600;

export class Folds {
  /** Each choice, with a node in its group by which to find that again. */
  private choices = new Map<Item["key"], { open: boolean; node: number }>();
  private implied = new Set<Item["key"]>();

  isOpen(item: Item): boolean {
    if (!item.isGroup) return false;
    return !item.parent || (this.choices.get(item.key)?.open ?? this.implied.has(item.key));
  }

  set(outline: Outline, item: Item, open: boolean): void {
    // Opening a group to find just one more would waste a click.
    for (let next: Item | undefined = item; next?.isGroup;) {
      this.choices.set(next.key, { open, node: outline.order[next.start] });
      const children = outline.children(next);
      next = open && children.length === 1 ? children[0] : undefined;
    }
  }

  /** Opens the groups around an item. */
  expose(outline: Outline, item: Item): void {
    for (const group of item.lineage().slice(1, -1)) {
      this.choices.set(group.key, { open: true, node: outline.order[group.start] });
    }
  }

  /** Opens a group and all in it, level by level, for as long as the drawing stays light. */
  openAll(outline: Outline, item: Item): void {
    let boxes = 0;
    const queue = [item];
    for (const group of queue) {
      const children = outline.children(group);
      boxes += children.length;
      if (boxes > MOST_BOXES_AT_ONCE) return;
      this.set(outline, group, true);
      queue.push(...children.filter((child) => child.isGroup));
    }
  }

  reset(): void {
    this.choices.clear();
    this.implied.clear();
  }

  /** Works out what is open by default. With `keep`, nothing that was open closes. */
  settle(outline: Outline, keep: boolean, selected: Item | null): void {
    if (!keep) this.implied.clear();
    for (const group of openAtFirst(outline)) this.implied.add(group.key);
    // A repeat or chunk that forms around what the user is looking at must not hide it.
    const watched = [...this.choices].map(([key, { open, node }]) =>
      open ? outline.find(key, node) : undefined,
    );
    for (const item of [...watched, selected]) {
      for (const group of item?.lineage().slice(0, -1) ?? []) this.implied.add(group.key);
    }
  }
}
