// Draws boxes that are links, with an arrow to each from those that it comes after.
import { dagre, html, useEffect, useMemo, useRef } from "../vendor/libraries.js";

const HEIGHT = 68;
const [NARROWEST, WIDEST, PADDING] = [156, 520, 36];

/** @typedef {{ id: string, after: string[], name: string, href: string, title?: string, class: string, body: unknown }} Box */

const ruler = /** @type {CanvasRenderingContext2D} */ (document.createElement("canvas").getContext("2d"));

function widthOf(name) {
  ruler.font = `bold 13px ${getComputedStyle(document.body).fontFamily}`;
  return Math.min(Math.max(Math.ceil(ruler.measureText(name).width) + PADDING, NARROWEST), WIDEST);
}

/** @param {Box[]} boxes */
function layOut(boxes) {
  const graph = new dagre.graphlib.Graph().setGraph({
    rankdir: "LR",
    nodesep: 18,
    ranksep: 44,
    marginx: 20,
    marginy: 20,
  });
  const keys = new Map(boxes.map((box, n) => [box.id, `n${n}`]));
  const before = new Map(boxes.map((box) => [box.id, box.after]));
  const ancestors = new Map();
  function above(id) {
    if (!ancestors.has(id))
      ancestors.set(id, new Set((before.get(id) ?? []).flatMap((other) => [other, ...above(other)])));
    return ancestors.get(id);
  }
  boxes.forEach((box, n) => graph.setNode(`n${n}`, { width: widthOf(box.name), height: HEIGHT }));
  boxes.forEach((box, n) => {
    // Leave out each edge that a longer path implies (a transitive reduction). Otherwise a
    // `finally` task would have an edge from every task.
    const direct = box.after.filter((id) => keys.has(id) && !box.after.some((other) => above(other).has(id)));
    for (const id of direct) graph.setEdge(keys.get(id) ?? "", `n${n}`, {});
  });
  dagre.layout(graph);
  function curve({ v, w }) {
    const [from, to] = [graph.node(v), graph.node(w)];
    const points = [
      { x: from.x + from.width / 2, y: from.y },
      ...graph.edge(v, w).points.slice(2, -2),
      { x: to.x - to.width / 2, y: to.y },
    ];
    const bend = (last, { x, y }) => `C${(last.x + x) / 2},${last.y} ${(last.x + x) / 2},${y} ${x},${y}`;
    return points.map((point, n) => (n ? bend(points[n - 1], point) : `M${point.x},${point.y}`)).join(" ");
  }
  const { width, height } = graph.graph();
  return { width, height, places: boxes.map((_, n) => graph.node(`n${n}`)), edges: graph.edges().map(curve) };
}

/** A ref for a container, in which the element that is marked as current is brought into view. */
export function useCurrentInView(chosen) {
  const container = useRef(/** @type {HTMLElement | null} */ (null));
  useEffect(() => {
    // On a narrow screen the panel is above the graph, and it is what the reader has asked for.
    if (innerWidth > 900)
      container.current?.querySelector('[aria-current="true"]')?.scrollIntoView({ block: "nearest", inline: "center" });
  }, [chosen]);
  return container;
}

/** @param {{ boxes: Box[], chosen?: string }} props */
export function Drawing({ boxes, chosen }) {
  const shape = JSON.stringify(boxes.map((box) => [box.id, box.after]));
  const { width, height, places, edges } = useMemo(() => layOut(boxes), [shape]);
  const style = ({ x, y, width }) => ({
    left: `${x - width / 2}px`,
    top: `${y - HEIGHT / 2}px`,
    width: `${width}px`,
    height: `${HEIGHT}px`,
  });
  return html`<div class="card flush canvas" ref=${useCurrentInView(chosen)}><div class="drawing" style=${{ width: `${width}px`, height: `${height}px` }}>
    <svg width=${width} height=${height} aria-hidden="true">
      <marker id="arrow" viewBox="0 0 8 8" refX="8" refY="4" markerWidth="5" markerHeight="5" orient="auto"><path d="M0,0 8,4 0,8z" /></marker>
      ${edges.map((path) => html`<path d=${path} marker-end="url(#arrow)" />`)}
    </svg>
    ${boxes.map(
      (
        box,
        n,
      ) => html`<a key=${box.id} href=${box.href} title=${box.title} aria-current=${box.id === chosen} class="node ${box.class}" style=${style(places[n])}>
      <b>${box.name}</b>${box.body}
    </a>`,
    )}
  </div></div>`;
}
