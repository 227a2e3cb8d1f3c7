// A chart, and the parts of its options that all charts share. ECharts is loaded on first use.
import { asText, rounded } from "../core/format.js";
import { session } from "../core/session.js";
import { html, useEffect, useRef } from "../vendor/libraries.js";

const SERIES_COLOURS = 6;

/** One of the theme's colours, by its name in base.css. */
export const colour = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();

/** The look of the line with this number. After the colours are used up, lines are dashed. */
export const lineOf = (n) => ({
  type: "line",
  color: colour(`series-${n % SERIES_COLOURS}`),
  lineStyle: { type: n < SERIES_COLOURS ? "solid" : "dashed" },
});

/**
 * It is drawn again whenever one of `inputs` changes. `summary` stands beside the title, and tells
 * the gist to those who cannot see the chart.
 * @param {{ title: string, summary?: string, option: () => object, inputs: unknown[], onPick?: (value: any) => void }} props
 */
export function Chart({ title, summary, option, inputs, onPick }) {
  const element = useRef(/** @type {HTMLElement | null} */ (null));
  const chart = useRef(/** @type {ReturnType<typeof import("../vendor/charts.js").init> | null} */ (null));
  useEffect(() => {
    const resizing = new ResizeObserver(() => chart.current?.resize());
    if (element.current) resizing.observe(element.current);
    return () => {
      resizing.disconnect();
      chart.current?.dispose();
    };
  }, []);
  useEffect(() => {
    import("../vendor/charts.js").then(({ init }) => {
      if (!element.current) return;
      chart.current ??= init(element.current);
      chart.current.setOption({ animation: false, ...option() }, true);
      chart.current.off("click").on("click", ({ value }) => onPick?.(value));
    });
  }, [...inputs, session.theme]);
  return html`<figure class="card">
    <figcaption><span>${title}</span>${summary && html` <span class="muted">${summary}</span>`}</figcaption>
    <div class="chart" role="img" aria-label=${title} ref=${element}></div>
  </figure>`;
}

export const axis = (more = {}) => ({
  axisLine: { show: true, lineStyle: { color: colour("edge") } },
  axisLabel: { color: colour("muted"), formatter: rounded, hideOverlap: true },
  nameTextStyle: { color: colour("muted") },
  splitLine: { lineStyle: { color: colour("line") } },
  ...more,
});

export const xAxis = (name, more = {}) =>
  axis({ name, nameLocation: "middle", nameGap: 26, splitLine: { show: false }, ...more });

/** The frame of a chart with two axes. `describe` gives a point's tooltip. */
export const frame = (describe, { hasLegend = false, trigger = "item" } = {}) => ({
  grid: {
    left: 8,
    right: 20,
    top: hasLegend ? 36 : 16,
    bottom: 30,
    outerBoundsMode: "same",
    outerBoundsContain: "axisLabel",
  },
  legend: { show: hasLegend, type: "scroll", top: 2, right: 0, textStyle: { color: colour("muted") } },
  // richText draws the tooltip on the canvas. By default ECharts would build it from HTML.
  tooltip: { renderMode: "richText", confine: true, trigger, formatter: describe },
});

/** The type of axis that suits these values. */
export function scaleOf(values) {
  if (!values.every((value) => typeof value === "number"))
    return { type: "category", data: [...new Set(values.map(asText))].sort() };
  const low = values.reduce((a, b) => Math.min(a, b), Infinity);
  const high = values.reduce((a, b) => Math.max(a, b), -Infinity);
  return low > 0 && high / low > 100 ? { type: "log" } : { type: "value", scale: true };
}
