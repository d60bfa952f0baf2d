/** Hears of the user's own moves in a pane. A `scroll` event may as well be the host's doing. */
export function onBrowse(pane: HTMLElement, listener: () => void): void {
  for (const type of ["wheel", "pointerdown", "keydown"]) {
    pane.addEventListener(type, listener, { passive: true, capture: true });
  }
}
