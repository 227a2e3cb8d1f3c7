// Gives each entry of the browser's history its own scroll position. The browser cannot do that
// here, because a page is still empty at the moment when it would scroll.
import { current } from "./route.js";

const PATIENCE_MS = 3000;

export function keepScrollPositions() {
  const positions = new Map();
  let entry = mark();
  let path = current().path;
  history.scrollRestoration = "manual";
  // This comes before the next page is drawn, which may scroll. A `hashchange` may come too late.
  addEventListener("popstate", () => {
    positions.set(entry, scrollY);
    const isNewPage = path !== current().path;
    [entry, path] = [mark(), current().path];
    const [wanted, mine, deadline] = [positions.get(entry), entry, Date.now() + PATIENCE_MS];
    function restore() {
      if (entry !== mine) return;
      if (document.documentElement.scrollHeight - innerHeight >= wanted - 1) scrollTo(0, wanted);
      else if (Date.now() < deadline) requestAnimationFrame(restore);
    }
    if (wanted !== undefined) setTimeout(restore, 50);
    else if (isNewPage) scrollTo(0, 0);
  });
}

function mark() {
  if (!history.state?.entry) history.replaceState({ entry: Math.random() }, "");
  return history.state.entry;
}
