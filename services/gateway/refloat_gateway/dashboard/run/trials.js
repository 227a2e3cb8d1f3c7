// The Trials tab of a search: its Pareto front, its objective over time, its parameters in parallel
// coordinates, and its leaderboard.
import { largeIntegers } from "../core/api.js";
import { asParameter, asText, count, rounded } from "../core/format.js";
import { useData } from "../core/hooks.js";
import { paths, runPath } from "../core/paths.js";
import { changed, go, opening } from "../core/route.js";
import { Download, LoadFault, Pager, State } from "../parts/basics.js";
import { Chart, axis, colour, frame, scaleOf, xAxis } from "../parts/chart.js";
import { html } from "../vendor/libraries.js";

const PAGE = 100;

/**
 * Each point ends with its trial's number.
 * @param {Api["Trial"][]} trials
 * @param {Api["Objective"]} objective
 */
function overTime(trials, { metric, maximize }) {
  const inOrder = trials.toSorted((a, b) => a.number - b.number);
  const points = (succeeded) =>
    inOrder
      .filter((trial) => (trial.state === "succeeded") === succeeded)
      .map((trial) => [trial.number, trial.metrics[metric], trial.number]);
  let best;
  const record = points(true).map(([n, value]) => [n, (best = Math[maximize ? "max" : "min"](best ?? value, value))]);
  const series = [
    { name: "best so far", type: "line", step: "end", data: record, showSymbol: false, color: colour("succeeded") },
    { name: "succeeded", type: "scatter", data: points(true), symbolSize: 7, color: colour("accent") },
    { name: "stopped", type: "scatter", data: points(false), symbolSize: 7, color: colour("waiting") },
  ];
  return {
    ...frame(({ value }) => `trial ${value[0]}: ${rounded(value[1])}`, { hasLegend: true }),
    xAxis: xAxis("trial", { minInterval: 1 }),
    yAxis: axis(scaleOf(trials.map((trial) => trial.metrics[metric]))),
    series: series.filter((each) => each.data.length > 0),
  };
}

/**
 * With more than two objectives, the front is not a line in the plane of the first two.
 * @param {Api["Trial"][]} trials
 * @param {Api["Objective"]} objective
 */
function front(trials, objective, pareto) {
  const [x, y] = [objective.metric, objective.further[0].metric];
  const done = trials.filter((trial) => trial.state === "succeeded");
  const onFront = new Set(pareto);
  const points = (isOnFront) =>
    done
      .filter((trial) => onFront.has(trial.number) === isOnFront)
      .map((trial) => [trial.metrics[x], trial.metrics[y], trial.number]);
  const best = points(true).sort((a, b) => a[0] - b[0]);
  return {
    ...frame(({ value }) => `trial ${value[2]}: ${x} ${rounded(value[0])}, ${y} ${rounded(value[1])}`, {
      hasLegend: true,
    }),
    xAxis: xAxis(x, scaleOf(done.map((trial) => trial.metrics[x]))),
    yAxis: axis({
      name: y,
      nameTextStyle: { color: colour("muted"), align: "left" },
      ...scaleOf(done.map((trial) => trial.metrics[y])),
    }),
    series: [
      { name: "beaten", type: "scatter", data: points(false), symbolSize: 7, color: colour("edge") },
      {
        name: "on the front",
        type: objective.further.length > 1 ? "scatter" : "line",
        data: best,
        symbol: "circle",
        symbolSize: 9,
        color: colour("succeeded"),
      },
    ],
  };
}

/** @param {Api["Trial"][]} trials */
function parallel(trials, metric, names) {
  const columns = [
    ...names.map((name) => trials.map((trial) => trial.params[name])),
    trials.map((trial) => trial.metrics[metric]),
  ];
  const scales = columns.map(scaleOf);
  const row = (_, rank) => [
    ...columns.map((column, n) => (scales[n].type === "category" ? asText(column[rank]) : column[rank])),
    rank,
  ];
  return {
    parallel: { left: 40, right: 64, top: 36, bottom: 16 },
    parallelAxis: [...names, metric].map((name, dim) =>
      axis({ dim, name, ...scales[dim], splitLine: { show: false } }),
    ),
    visualMap: {
      show: false,
      dimension: columns.length,
      min: 0,
      max: Math.max(trials.length - 1, 1),
      inRange: { color: [colour("accent"), colour("edge"), colour("line")] },
    },
    series: { type: "parallel", lineStyle: { width: 1.5, opacity: 0.8 }, data: trials.map(row).reverse() },
  };
}

/** @param {TabProps} props */
export function Trials({ run, query, tick }) {
  const search = run.searches.find((id) => id === query.search) ?? run.searches[0];
  const { data, error } = useData(paths.trials(run.run_id, search), tick, { exact: largeIntegers });
  if (!data?.objective) return html`<${LoadFault} error=${error} />`;
  const { trials, objective, pareto } = data;
  const offset = Number(query.offset) || 0;
  const pick = (point) => point.length === 3 && go(opening(`${search}[${point[2]}]`));
  const [metrics, params] = ["metrics", "params"].map((key) => [
    ...new Set(trials.flatMap((trial) => Object.keys(trial[key]))),
  ]);
  const arrows = new Map([objective, ...objective.further].map((each) => [each.metric, each.maximize ? " ↑" : " ↓"]));
  const hasParents = trials.some((trial) => trial.parent !== null);
  const measured = trials.filter((trial) => Object.hasOwn(trial.metrics, objective.metric));
  return html`
    <div class="toolbar">
      <label>Search <select value=${search} onChange=${(event) => go(changed({ search: event.target.value, offset: null }))}>${run.searches.map((id) => html`<option>${id}</option>`)}</select></label>
      <${Download} path=${runPath(run.run_id, "/trials", { node: search, format: "csv" })}>Download CSV<//>
    </div>
    ${
      measured.length > 0 &&
      html`<div class="charts">
      ${pareto.length > 0 && html`<${Chart} title="The Pareto front" summary=${count(pareto.length, "trial")} inputs=${[data]} option=${() => front(measured, objective, pareto)} onPick=${pick} />`}
      <${Chart} title="${objective.metric} by trial" inputs=${[data]} option=${() => overTime(measured, objective)} onPick=${pick} />
      <${Chart} title="Parameters" summary="the bluer, the better" inputs=${[data]} option=${() => parallel(measured, objective.metric, params)} />
    </div>`
    }
    <div class="card flush"><table aria-label="Leaderboard">
      <thead><tr><th>Trial</th><th>State</th>${hasParents && html`<th>Parent</th>`}${[...metrics, ...params].map((name) => html`<th class="number">${name}${arrows.get(name)}</th>`)}</tr></thead>
      <tbody>${trials.slice(offset, offset + PAGE).map(
        (trial) => html`<tr key=${trial.number} aria-current=${query.node === `${search}[${trial.number}]`}>
        <td><a href=${opening(`${search}[${trial.number}]`)}>${trial.number}</a></td>
        <td><${State} state=${trial.state} />${pareto.includes(trial.number) && html` <small>on the front</small>`}</td>
        ${hasParents && html`<td>${trial.parent}</td>`}
        ${metrics.map((name) => html`<td class="number" title=${asText(trial.metrics[name])}><b>${rounded(trial.metrics[name] ?? "")}</b></td>`)}
        ${params.map((name) => html`<td class="number" title=${asText(trial.params[name])}>${asParameter(trial.params[name] ?? "")}</td>`)}
      </tr>`,
      )}</tbody>
    </table></div>
    <${Pager} offset=${offset} size=${PAGE} total=${trials.length} />`;
}
