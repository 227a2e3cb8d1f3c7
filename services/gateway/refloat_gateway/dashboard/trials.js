// The Trials tab of a search: its objective over time, its parameters in parallel coordinates, and
// its leaderboard.
import { download, largeIntegers, runPath, useData } from "./api.js";
import { Fault, Pager, State, asNumber, asText } from "./parts.js";
import { changed } from "./route.js";
import { html, useEffect, useRef } from "./vendor/libraries.js";

const PAGE = 100;

function Chart({ title, option, inputs }) {
  const element = useRef(), chart = useRef();
  useEffect(() => {
    const resizing = new ResizeObserver(() => chart.current?.resize());
    resizing.observe(element.current);
    return () => (resizing.disconnect(), chart.current?.dispose());
  }, []);
  useEffect(() => {
    import("./vendor/charts.js").then(({ init }) => {
      if (!element.current) return;
      const style = getComputedStyle(element.current);
      (chart.current ??= init(element.current)).setOption({ animation: false, ...option((name) => style.getPropertyValue(`--${name}`).trim()) }, true);
    });
  }, inputs);
  return html`<figure class="card"><figcaption>${title}</figcaption><div class="chart" role="img" aria-label=${title} ref=${element}></div></figure>`;
}

const axis = (colour) => ({
  axisLine: { show: true, lineStyle: { color: colour("edge") } },
  axisLabel: { color: colour("muted"), formatter: asNumber, hideOverlap: true },
  nameTextStyle: { color: colour("text") },
  splitLine: { lineStyle: { color: colour("line") } },
});

const legend = (colour) => ({ top: 0, right: 0, textStyle: { color: colour("muted") } });

function scaleOf(values) {
  if (!values.every((value) => typeof value === "number")) return { type: "category", data: [...new Set(values.map(asText))].sort() };
  const [low, high] = [values.reduce((a, b) => Math.min(a, b), Infinity), values.reduce((a, b) => Math.max(a, b), -Infinity)];
  return low > 0 && high / low > 100 ? { type: "log" } : { type: "value", scale: true };
}

function overTime(trials, { metric, maximize }, colour) {
  const points = trials.map((trial) => [trial.number, trial.metrics[metric], trial.state]).sort((a, b) => a[0] - b[0]);
  let best;
  const record = points.filter((point) => point[2] === "succeeded").map(([n, value]) => [n, (best = Math[maximize ? "max" : "min"](best ?? value, value))]);
  return {
    grid: { left: 56, right: 16, top: 36, bottom: 40 },
    legend: legend(colour),
    // richText draws the tooltip on the canvas. By default ECharts would build it from HTML.
    tooltip: { renderMode: "richText", formatter: ({ value }) => `trial ${value[0]}: ${asNumber(value[1])}` },
    xAxis: { ...axis(colour), name: "trial", nameLocation: "middle", nameGap: 24, minInterval: 1, splitLine: { show: false } },
    yAxis: { ...axis(colour), name: metric, ...scaleOf(points.map((point) => point[1])) },
    series: [
      { name: "best so far", type: "line", step: "end", data: record, showSymbol: false, color: colour("succeeded") },
      { name: "succeeded", type: "scatter", data: points.filter((point) => point[2] === "succeeded"), symbolSize: 7, color: colour("accent") },
      { name: "stopped", type: "scatter", data: points.filter((point) => point[2] !== "succeeded"), symbolSize: 7, color: colour("waiting") },
    ],
  };
}

// With more than two objectives, the front is not a line in the plane of the first two.
function front(trials, objective, pareto, colour) {
  const [x, y] = [objective.metric, objective.further[0].metric];
  const points = (list) => list.map((trial) => [trial.metrics[x], trial.metrics[y], trial.number]);
  const done = trials.filter((trial) => trial.state === "succeeded"), onFront = new Set(pareto);
  const best = points(done.filter((trial) => onFront.has(trial.number))).sort((a, b) => a[0] - b[0]);
  return {
    grid: { left: 56, right: 16, top: 36, bottom: 40 },
    legend: legend(colour),
    tooltip: { renderMode: "richText", formatter: ({ value }) => `trial ${value[2]}: ${x} ${asNumber(value[0])}, ${y} ${asNumber(value[1])}` },
    xAxis: { ...axis(colour), name: x, nameLocation: "middle", nameGap: 24, ...scaleOf(done.map((trial) => trial.metrics[x])) },
    yAxis: { ...axis(colour), name: y, ...scaleOf(done.map((trial) => trial.metrics[y])) },
    series: [
      { name: "beaten", type: "scatter", data: points(done.filter((trial) => !onFront.has(trial.number))), symbolSize: 7, color: colour("edge") },
      { name: "on the front", type: objective.further.length > 1 ? "scatter" : "line", data: best, symbol: "circle", symbolSize: 9, color: colour("succeeded") },
    ],
  };
}

function parallel(trials, { metric }, names, colour) {
  const columns = [...names.map((name) => trials.map((trial) => trial.params[name])), trials.map((trial) => trial.metrics[metric])];
  const scales = columns.map(scaleOf);
  const row = (_, rank) => [...columns.map((column, n) => (scales[n].type === "category" ? asText(column[rank]) : column[rank])), rank];
  return {
    parallel: { left: 40, right: 64, top: 36, bottom: 16 },
    parallelAxis: [...names, metric].map((name, dim) => ({ ...axis(colour), dim, name, ...scales[dim], splitLine: { show: false } })),
    visualMap: { show: false, dimension: columns.length, min: 0, max: Math.max(trials.length - 1, 1), inRange: { color: [colour("accent"), colour("edge"), colour("line")] } },
    series: { type: "parallel", lineStyle: { width: 1.5, opacity: 0.8 }, data: trials.map(row).reverse() },
  };
}

export function Trials({ run, query, tick, theme }) {
  const search = run.searches.includes(query.search) ? query.search : run.searches[0];
  const { data, error } = useData(runPath(run.run_id, "/trials", { node: search }), tick, { exact: largeIntegers });
  if (!data) return html`<${Fault} error=${error} />`;
  const { trials, objective, pareto } = data, offset = +query.offset || 0;
  const [metrics, params] = ["metrics", "params"].map((key) => [...new Set(trials.flatMap((trial) => Object.keys(trial[key])))]);
  const arrows = new Map([objective, ...objective.further].map((each) => [each.metric, each.maximize ? " ↑" : " ↓"]));
  const hasParents = trials.some((trial) => trial.parent !== null);
  const measured = trials.filter((trial) => Object.hasOwn(trial.metrics, objective.metric));
  return html`
    <div class="toolbar">
      <nav class="chips" aria-label="Searches">${run.searches.slice(0, 30).map((id) => html`<a href=${changed({ search: id, offset: null })} aria-current=${id === search}>${id}</a>`)}</nav>
      <button onClick=${() => download(runPath(run.run_id, "/trials", { node: search, format: "csv" }))}>Download CSV</button>
    </div>
    ${measured.length > 0 && html`<div class="charts">
      ${pareto.length > 0 && html`<${Chart} title="The Pareto front" inputs=${[data, theme]} option=${(colour) => front(measured, objective, pareto, colour)} />`}
      <${Chart} title="Objective over time, and the best so far" inputs=${[data, theme]} option=${(colour) => overTime(measured, objective, colour)} />
      <${Chart} title="Parameters: the bluer, the better" inputs=${[data, theme]} option=${(colour) => parallel(measured, objective, params, colour)} />
    </div>`}
    <div class="card flush"><table aria-label="Leaderboard">
      <thead><tr><th>Trial</th><th>State</th>${hasParents && html`<th>Parent</th>`}${[...metrics, ...params].map((name) => html`<th class="number">${name}${arrows.get(name)}</th>`)}</tr></thead>
      <tbody>${trials.slice(offset, offset + PAGE).map((trial) => html`<tr key=${trial.number} aria-current=${query.node === `${search}[${trial.number}]`}>
        <td><a href=${changed({ node: `${search}[${trial.number}]`, attempt: null })}>${trial.number}</a></td>
        <td><${State} state=${trial.state} />${pareto.includes(trial.number) && html` <small>on the front</small>`}</td>
        ${hasParents && html`<td>${trial.parent}</td>`}
        ${metrics.map((name) => html`<td class="number"><b>${asNumber(trial.metrics[name] ?? "")}</b></td>`)}
        ${params.map((name) => html`<td class="number">${asNumber(trial.params[name] ?? "")}</td>`)}
      </tr>`)}</tbody>
    </table></div>
    <${Pager} offset=${offset} size=${PAGE} total=${trials.length} />`;
}
