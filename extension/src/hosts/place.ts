/** An element that is moved loses its focus and scroll positions. Returns what puts them back. */
export function rememberPlace(holder: HTMLElement): () => void {
  const scrolled = new Map<Element, number>();
  let focused: HTMLElement | null = null;
  const onScroll = ({ target }: Event) => {
    if (!holder.isConnected) return;
    for (const element of scrolled.keys()) if (!element.isConnected) scrolled.delete(element);
    scrolled.set(target as Element, (target as Element).scrollTop);
  };
  holder.addEventListener("scroll", onScroll, true);
  holder.addEventListener("focusin", ({ target }) => (focused = target as HTMLElement));
  holder.addEventListener("focusout", () => {
    queueMicrotask(
      () => holder.isConnected && !holder.matches(":focus-within") && (focused = null),
    );
  });
  return () => {
    for (const [element, top] of scrolled) element.scrollTop = top;
    focused?.focus({ preventScroll: true });
  };
}
