// The Timeline tab: bars that show when each node was queued, waited, ran and backed off.
import { count, duration, took } from "../core/format.js";
import { useData } from "../core/hooks.js";
import { paths } from "../core/paths.js";
import { opening } from "../core/route.js";
import { Empty, LoadFault, Pager } from "../parts/basics.js";
import { html, useContext } from "../vendor/libraries.js";
import { IsInterrupted } from "./node_state.js";

const PAGE = 100;
const LEGEND = {
  queued: "queued",
  waiting: "waiting",
  running: "running",
  "running done": "succeeded",
  "running broke": "failed",
  backoff: "backoff",
};
const LONGEST_GAP = 0.08;
const SHORTEST_GAP_MS = 3000;

// Maps a time to a fraction of the chart's width. Long periods in which nothing happened are
// shortened, because the hours before someone pressed Retry would leave no room for the attempts.
function scale(spans) {
  /** @type {any[]} */
  const busy = [];
  for (const [start, end] of spans.toSorted((a, b) => a[0] - b[0])) {
    if (start <= busy.at(-1)?.[1]) busy.at(-1)[1] = Math.max(end, busy.at(-1)[1]);
    else busy.push([start, end]);
  }
  const longest = LONGEST_GAP * busy.reduce((sum, [start, end]) => sum + end - start, 1);
  const cuts = busy
    .slice(1)
    .map(([start], n) => ({ at: start, length: start - busy[n][1] }))
    .filter((gap) => gap.length > Math.max(longest, SHORTEST_GAP_MS));
  const shifted = (time) =>
    time - busy[0][0] - cuts.reduce((sum, cut) => sum + (cut.at <= time ? cut.length - longest : 0), 0);
  const whole = shifted(busy.at(-1)[1]) || 1;
  const gaps = cuts.map((cut) => ({
    length: cut.length,
    start: (shifted(cut.at) - longest) / whole,
    end: shifted(cut.at) / whole,
  }));
  return { share: (time) => shifted(time) / whole, gaps, total: busy.at(-1)[1] - busy[0][0] };
}

const stretch = (/** @type {number[]} */ [start, end]) => ({
  left: `${100 * start}%`,
  width: `${100 * (end - start)}%`,
});

/** @param {TabProps} props */
export function Timeline({ run, query, tick }) {
  const offset = Number(query.offset) || 0;
  const { data, error } = useData(paths.nodes(run.run_id, { deep: true, offset, limit: PAGE }), tick);
  // Nothing tells when an attempt was interrupted, so its bar has no length.
  const now = useContext(IsInterrupted) ? 0 : Date.now();
  /** @param {Api["Span"]} span */
  const ends = ({ start, end }) => [Date.parse(start), end ? Date.parse(end) : Math.max(now, Date.parse(start))];
  if (!data?.nodes.length)
    return html`<${LoadFault} error=${error} />${data && html`<${Empty}>Nothing has started yet.<//>`}`;
  const { share, gaps, total } = scale(data.nodes.flatMap((node) => node.spans.map(ends)));
  const ofPage =
    data.total > data.nodes.length
      ? `${duration(total)} for ${count(data.nodes.length, "node")} on this page, and `
      : "";
  const outcome = (span) => (span.failed ? "broke" : span.end && span.kind === "running" ? "done" : "");
  return html`<div class="card timeline">
    <div class="legend">${Object.entries(LEGEND).map(([kind, label]) => html`<span><i class="span ${kind}"></i> ${label}</span>`)}<span class="muted">${now > 0 && `${ofPage}${took(run.started_at, run.finished_at)} in all`}</span></div>
    ${data.nodes.map(
      (node) => html`<a key=${node.id} class="row" href=${opening(node.id)} aria-current=${node.id === query.node}>
      <span class="name" title=${node.id}>${node.id}</span>
      <span class="track">
        ${gaps.map((gap) => html`<i class="gap" title="nothing for ${duration(gap.length)}" style=${stretch([gap.start, gap.end])}></i>`)}
        ${node.spans.map((span) => {
          const [start, end] = ends(span);
          const label = `attempt ${span.attempt}: ${span.kind} for ${duration(end - start)}${span.note && `, ${span.note}`}`;
          return html`<i class="span ${span.kind} ${outcome(span)}" role="img" title=${label} aria-label=${label} style=${stretch(ends(span).map(share))}></i>`;
        })}
      </span>
      <span class="muted number">${duration(node.spans.map(ends).reduce((sum, [start, end]) => sum + end - start, 0))}</span>
    </a>`,
    )}
  </div>
  <${Pager} offset=${offset} size=${PAGE} total=${data.total} />`;
}
