/** An element that is moved loses its focus and scroll positions. This puts them back. */
export class Place {
  private scrolled = new Map<Element, number>();
  private focused: HTMLElement | null = null;
  private moving = false;

  constructor(holder: HTMLElement) {
    const onScroll = ({ target }: Event) => {
      if (!holder.isConnected || this.moving) return;
      for (const element of this.scrolled.keys()) {
        if (!element.isConnected) this.scrolled.delete(element);
      }
      this.scrolled.set(target as Element, (target as Element).scrollTop);
    };
    holder.addEventListener("scroll", onScroll, true);
    holder.addEventListener("focusin", ({ target }) => (this.focused = target as HTMLElement));
    holder.addEventListener("focusout", () => {
      queueMicrotask(() => {
        if (holder.isConnected && !holder.matches(":focus-within")) this.focused = null;
      });
    });
  }

  /** Until `restore`, scrolling is the move's doing and not the user's. */
  hold(): void {
    this.moving = true;
  }

  restore(): void {
    this.moving = false;
    for (const [element, top] of this.scrolled) element.scrollTop = top;
    this.focused?.focus({ preventScroll: true });
  }
}
