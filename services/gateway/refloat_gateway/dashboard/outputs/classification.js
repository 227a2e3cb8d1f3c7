// Draws what KFP's ClassificationMetrics put in an artifact's metadata: ROC curves and confusion matrices.
import { asText, rounded, toNumber } from "../core/format.js";
import { Chart, axis, colour, frame, xAxis } from "../parts/chart.js";
import { html } from "../vendor/libraries.js";

const CLASSES = 50;

const isCurve = (points) =>
  Array.isArray(points) &&
  points.every((point) => toNumber(point?.recall) !== undefined && toNumber(point.falsePositiveRate) !== undefined);
const isMatrix = (matrix) =>
  Array.isArray(matrix?.annotationSpecs) &&
  Array.isArray(matrix.rows) &&
  matrix.rows.every((each) => Array.isArray(each?.row));

/** Whether an entry of the metadata is drawn here. One of another shape is shown as its JSON. */
export function isDrawn(key, value) {
  if (key === "evaluationSlices")
    return (
      Array.isArray(value) &&
      value.every((each) =>
        Object.entries(each?.sliceClassificationMetrics ?? { none: 0 }).every(([name, part]) => isDrawn(name, part)),
      )
    );
  return (key === "confidenceMetrics" && isCurve(value)) || (key === "confusionMatrix" && isMatrix(value));
}

function RocCurve({ readings, of }) {
  const points = readings
    .map((each) => [toNumber(each.falsePositiveRate), toNumber(each.recall), each.confidenceThreshold])
    .sort((a, b) => a[0] - b[0] || a[1] - b[1]);
  const option = () => ({
    ...frame(
      ({ value: [x, y, threshold] }) =>
        `threshold ${rounded(threshold)}\ntrue positive rate ${rounded(y)}\nfalse positive rate ${rounded(x)}`,
    ),
    xAxis: xAxis("false positive rate", { min: 0, max: 1 }),
    yAxis: axis({ min: 0, max: 1 }),
    series: [
      {
        type: "line",
        data: points.map(([x, y, threshold]) => [x, y, toNumber(threshold) ?? threshold]),
        color: colour("accent"),
        symbolSize: points.length > 50 ? 2 : 6,
        areaStyle: { opacity: 0.08 },
      },
      {
        type: "line",
        data: [
          [0, 0],
          [1, 1],
        ],
        silent: true,
        showSymbol: false,
        color: colour("edge"),
        lineStyle: { type: "dashed", width: 1 },
      },
    ],
  });
  return html`<${Chart} title="ROC curve${of}" summary="true positive rate at ${points.length} thresholds" inputs=${[JSON.stringify(readings)]} option=${option} />`;
}

function ConfusionMatrix({ matrix, of }) {
  const names = matrix.annotationSpecs.slice(0, CLASSES).map((each) => asText(each?.displayName ?? ""));
  const rows = matrix.rows
    .slice(0, CLASSES)
    .map((each) => each.row.slice(0, CLASSES).map((cell) => toNumber(cell) ?? cell));
  const most = Math.max(...rows.flat().filter(Number.isFinite), Number.MIN_VALUE);
  return html`<figure class="card">
    <figcaption><span>Confusion matrix${of}</span> <span class="muted">actual in rows, predicted in columns${matrix.rows.length > CLASSES && `, for the first ${CLASSES} classes`}</span></figcaption>
    <div class="sheet" tabindex="0" role="group" aria-label="Cells"><table class="matrix" aria-label="Confusion matrix${of}">
      <thead><tr><td></td>${names.map((name) => html`<th scope="col">${name}</th>`)}</tr></thead>
      <tbody>${rows.map((row, n) => html`<tr><th scope="row">${names[n]}</th>${row.map((cell) => html`<td style=${{ "--share": `${(45 * cell) / most || 0}%` }}>${rounded(cell)}</td>`)}</tr>`)}</tbody>
    </table></div>
  </figure>`;
}

function drawings(metadata, of) {
  const has = (key) => isDrawn(key, metadata[key]);
  return [
    has("confidenceMetrics") && html`<${RocCurve} readings=${metadata.confidenceMetrics} of=${of} />`,
    has("confusionMatrix") && html`<${ConfusionMatrix} matrix=${metadata.confusionMatrix} of=${of} />`,
    has("evaluationSlices") &&
      metadata.evaluationSlices.map((each) => drawings(each.sliceClassificationMetrics, ` of ${asText(each.slice)}`)),
  ].filter(Boolean);
}

export function Classification({ metadata }) {
  const drawn = drawings(metadata, "");
  return drawn.length > 0 && html`<div class="charts">${drawn}</div>`;
}
