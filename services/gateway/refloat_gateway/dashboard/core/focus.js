// Keeps the keyboard's place. If the element that has the focus is removed, a browser drops the focus.

const PATIENCE_MS = 50; // A dialog or a panel that closes first gives the focus back by itself.

/** The focus then goes to the nearest part of the page that was around that element. */
export function keepFocus() {
  /** @type {EventTarget[]} */
  let around = [];
  let timer;
  addEventListener("focusin", (event) => (around = event.composedPath()));
  function rescue() {
    const [lost, ...others] = around.filter((each) => each instanceof HTMLElement);
    if (!lost || lost.isConnected || document.activeElement !== document.body) return;
    const nearest = others.find((each) => each.isConnected && each.matches('[tabindex="-1"], dialog'));
    (nearest ?? document.querySelector("main"))?.focus({ preventScroll: true });
  }
  new MutationObserver(() => {
    clearTimeout(timer);
    timer = setTimeout(rescue, PATIENCE_MS);
  }).observe(document.body, { childList: true, subtree: true });
}
