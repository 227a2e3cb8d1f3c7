// How a pipeline's durations and metrics have gone over its latest runs. A point leads to its run.
import { asMetric, briefTime, count, duration, elapsed } from "../core/format.js";
import { useClock, useData } from "../core/hooks.js";
import { paths } from "../core/paths.js";
import { go, runLink } from "../core/route.js";
import { LoadFault } from "../parts/basics.js";
import { Chart, axis, colour, frame, scaleOf } from "../parts/chart.js";
import { html, useState } from "../vendor/libraries.js";

const RUNS = 200;
const METRICS = 5;

/** @param {Api["ListedRun"]} run */
const point = (run, value) => [Date.parse(run.started_at ?? ""), value, run.run_id, run.pipeline ?? ""];

function overTime(series, yAxis, format) {
  const describe = ({ value: [time, value, id, version] }) =>
    [format(value), id, `${briefTime(time)} ${version}`].join("\n");
  const times = axis({
    type: "time",
    splitNumber: 3,
    splitLine: { show: false },
    axisLabel: { color: colour("muted"), hideOverlap: true, textMargin: [0, 8] },
  });
  const shown = series.filter((each) => each.data.length > 0);
  return { ...frame(describe, { hasLegend: shown.length > 1 }), xAxis: times, yAxis, series: shown };
}

/**
 * A retried run has its own series, as its time includes the wait for the retry.
 * @param {Api["ListedRun"][]} runs
 */
function durations(runs) {
  const series = (name, tone, symbol, fits) => ({
    name,
    symbol,
    type: "scatter",
    symbolSize: 8,
    color: colour(tone),
    data: runs.filter(fits).map((run) => point(run, elapsed(run.resumed_at ?? run.started_at, run.finished_at))),
  });
  const all = [
    series("succeeded", "succeeded", "circle", (run) => run.state === "succeeded" && run.epoch === 1),
    series("last retry", "accent", "diamond", (run) => run.state === "succeeded" && run.epoch > 1),
    series("failed", "failed", "triangle", (run) => run.state === "failed"),
    series("cancelled", "waiting", "rect", (run) => run.state === "cancelled"),
  ];
  return overTime(all, axis({ axisLabel: { color: colour("muted"), formatter: duration } }), duration);
}

/** @param {Api["ListedRun"][]} runs */
function metric(runs, name) {
  const data = runs.map((run) => point(run, run.metrics[name]));
  const line = {
    type: "line",
    data,
    symbol: "circle",
    symbolSize: 7,
    color: colour("accent"),
    lineStyle: { width: 1.5 },
  };
  return overTime([line], axis(scaleOf(data.map((each) => each[1]).filter((value) => value !== null))), asMetric);
}

/**
 * A run's output often only passes on a node's metric, which then needs no second chart.
 * @param {Api["ListedRun"][]} runs
 */
function distinctMetrics(runs) {
  const names = [...new Set(runs.toReversed().flatMap((run) => Object.keys(run.metrics)))];
  const isPassedOn = (name) => {
    const output = name.slice(name.indexOf(".") + 1);
    return output !== name && runs.every((run) => run.metrics[name] === run.metrics[output]);
  };
  return names.filter((name) => !isPassedOn(name));
}

export function Trends({ filters }) {
  const { data, error } = useData(paths.runs({ ...filters, sort: "-started", limit: RUNS }), useClock(10_000));
  const [showsAll, setShowsAll] = useState(false);
  const runs = data?.runs.filter((run) => run.finished_at && run.state !== "rejected").reverse() ?? [];
  if (!runs.length) return html`<${LoadFault} error=${error} />`;
  const names = distinctMetrics(runs);
  const shared = {
    inputs: [runs.map((run) => `${run.run_uid} ${run.seq}`).join()],
    onPick: (value) => go(runLink(value[2])),
  };
  const succeeded = runs.filter((run) => run.state === "succeeded").length;
  function metricChart(name) {
    const having = runs.filter((run) => Object.hasOwn(run.metrics, name));
    return html`<${Chart} key=${name} title=${name} summary="last ${asMetric(having[having.length - 1].metrics[name])}" option=${() => metric(having, name)} ...${shared} />`;
  }
  return html`<section aria-label="Trends">
    <div class="charts">
      <${Chart} title="Duration" summary="${succeeded} of the last ${count(runs.length, "run")} succeeded" option=${() => durations(runs)} ...${shared} />
      ${names.slice(0, showsAll ? undefined : METRICS).map(metricChart)}
    </div>
    ${!showsAll && names.length > METRICS && html`<p><button class="link" onClick=${() => setShowsAll(true)}>Show all ${names.length} metrics</button></p>`}
  </section>`;
}
