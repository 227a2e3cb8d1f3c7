// Shows metrics: as tiles, and as curves that grow while their task runs.
import { call } from "../core/api.js";
import { asMetric, asText, count } from "../core/format.js";
import { useClock, useLoaded } from "../core/hooks.js";
import { paths } from "../core/paths.js";
import { LoadFault } from "../parts/basics.js";
import { Chart, axis, frame, lineOf, scaleOf, xAxis } from "../parts/chart.js";
import { presentAttempt } from "../run/node_state.js";
import { html, useMemo } from "../vendor/libraries.js";

const CURVES = 24;
/** In a report, these say how far the task is. The first that only grows is the axis of a curve. */
const POSITIONS = ["step", "epoch"];

/** @typedef {{ along: string, points: [number, number | null][] }} Curve */

export function MetricTiles({ metrics }) {
  const entries = Object.entries(metrics);
  return (
    entries.length > 0 &&
    html`<dl class="tiles">${entries.map(([name, value]) => html`<div key=${name}><dt>${name}</dt><dd title=${asText(value)}>${asMetric(value)}</dd></div>`)}</dl>`
  );
}

/** Returns a function that fetches what an attempt has reported since its last call, and gives all its curves. */
export function curveReader(runId, node, attempt = /** @type {number | undefined} */ (undefined)) {
  /** @type {Map<string, Record<string, number | null>[]>} */
  const reports = new Map();
  let offset = 0;
  /** @type {Map<string, Curve>} */
  let curves = new Map();
  return async (signal) => {
    const start = offset;
    for (let hasMore = true; hasMore;) {
      const part = await call(paths.reports(runId, { node, attempt, offset }), { signal });
      for (const row of part.rows)
        for (const name of Object.keys(row)) (reports.get(name) ?? reports.set(name, []).get(name))?.push(row);
      [offset, hasMore] = [part.offset, part.has_more];
    }
    if (offset !== start)
      curves = new Map(
        [...reports].filter(([name]) => !POSITIONS.includes(name)).map(([name, rows]) => [name, curveOf(name, rows)]),
      );
    return curves;
  };
}

/** @returns {Curve} */
function curveOf(name, rows) {
  const grows = (key) =>
    rows.every((row, n) => typeof row[key] === "number" && (n === 0 || row[key] > rows[n - 1][key]));
  const along = POSITIONS.find(grows);
  return { along: along ?? "report", points: rows.map((row, n) => [along ? row[along] : n + 1, row[name]]) };
}

/** @param {{ name?: string, number?: number, curve: Curve }[]} lines The line of a run that is compared has its id, and a number for its colour. */
export function curveOption(lines) {
  const values = lines.flatMap(({ curve }) => curve.points.map(([, value]) => value)).filter((value) => value !== null);
  const along = [...new Set(lines.map(({ curve }) => curve.along))].join(" or ");
  const describe = (points) =>
    [
      `${along} ${points[0].value[0]}`,
      ...points.map(({ seriesIndex, value }) => `${lines[seriesIndex].name ?? ""} ${asMetric(value[1])}`.trim()),
    ].join("\n");
  return {
    ...frame(describe, { hasLegend: Boolean(lines[0].name), trigger: "axis" }),
    xAxis: xAxis(along, { min: "dataMin", max: "dataMax" }),
    yAxis: axis(scaleOf(values)),
    series: lines.map(({ name, number = 0, curve }) => ({
      ...lineOf(number),
      name,
      data: curve.points,
      showSymbol: curve.points.length < 30,
      symbol: "circle",
      symbolSize: 5,
      sampling: curve.points.length > 5000 ? "minmax" : undefined,
    })),
  };
}

/**
 * What an attempt has reported. Without `attempt`, it is the one that made the node's result.
 * @param {{ run: Api["RunOverview"], node: Api["Node"], attempt?: Api["Attempt"], otherwise?: unknown }} props
 */
export function Reported({ run, node, attempt, otherwise }) {
  const shown = attempt ?? presentAttempt(node);
  // Each retry may find another result in the cache.
  const key = JSON.stringify([run.run_uid, node.id, shown?.number ?? [run.epoch, node.cached_from]]);
  const isRunning = Boolean(shown && !shown.finished_at);
  const read = useMemo(() => curveReader(run.run_id, node.id, shown?.number), [key]);
  const { data, error } = useLoaded(key, read, `${useClock(isRunning ? 1000 : 0)} ${isRunning}`);
  const curves = [...(data ?? [])];
  const drawn = curves.filter(([, { points }]) => points.length > 1).slice(0, CURVES);
  const single = curves
    .filter((each) => !drawn.includes(each))
    .map(([name, { points }]) => [name, points[points.length - 1][1]]);
  if (data && !curves.length) return otherwise;
  return html`<${LoadFault} error=${error} />
    <${MetricTiles} metrics=${Object.fromEntries(single)} />
    ${
      drawn.length > 0 &&
      html`<div class="charts">${drawn.map(
        ([
          name,
          curve,
        ]) => html`<${Chart} key=${name} title=${name} inputs=${[curve]} option=${() => curveOption([{ curve }])}
      summary="${asMetric(curve.points[curve.points.length - 1][1])} after ${count(curve.points.length, "report")}" />`,
      )}</div>`
    }`;
}
