/** Hears of the user's own moves in a list. A `scroll` event may as well be the host's doing. */
export function onBrowse(list: HTMLElement, listener: () => void): void {
  for (const type of ["wheel", "pointerdown", "keydown"]) {
    list.addEventListener(type, listener, { passive: true });
  }
}
