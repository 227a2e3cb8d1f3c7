// Shows the first rows of a CSV, TSV or Parquet file.
import { count, cut } from "../core/format.js";
import { useLoaded } from "../core/hooks.js";
import { Loading } from "../parts/basics.js";
import { html } from "../vendor/libraries.js";

const ROWS = 100;
const COLUMNS = 50;

/** @typedef {{ header: string[], rows: unknown[][], total?: number }} Rows `total` is left out if it is not known. */

/** @returns {Promise<Rows>} */
async function fromText(text, isWhole, name) {
  const { Papa } = await import("../vendor/formats.js");
  const { data, errors } = Papa.parse(text, { skipEmptyLines: true, delimiter: /\.tsv$/i.test(name) ? "\t" : "" });
  const [header = [], ...rows] = /** @type {string[][]} */ (data);
  // The last row of a file's start may end in the middle of a number, or of a quoted cell.
  const fault = errors.find(({ type, row }) => type === "Quotes" && (isWhole || row !== rows.length));
  if (fault)
    refuse(`Its row ${(fault.row ?? 0) + 1} has a stray quote, so its cells cannot be told apart. Show it as text.`);
  return isWhole ? { header, rows, total: rows.length } : { header, rows: rows.slice(0, -1) };
}

/** @returns {never} */
function refuse(message) {
  throw Object.assign(new Error(message), { code: "invalid" });
}

/** @returns {Promise<Rows>} */
async function fromParquet(blob) {
  const { parquetMetadata, parquetReadObjects } = await import("../vendor/formats.js");
  const file = await blob.arrayBuffer();
  try {
    const records = await parquetReadObjects({ file, rowEnd: ROWS });
    const header = Object.keys(records[0] ?? {});
    return {
      header,
      rows: records.map((record) => header.map((name) => record[name])),
      total: Number(parquetMetadata(file).num_rows),
    };
  } catch (error) {
    return refuse(`It cannot be read as Parquet here (${error.message}). Download it.`);
  }
}

function cell(value) {
  if (value instanceof Date) return value.toISOString();
  const isNested = typeof value === "object" && value !== null;
  return cut(
    isNested ? JSON.stringify(value, (_, part) => (typeof part === "bigint" ? `${part}` : part)) : `${value ?? ""}`,
    200,
  );
}

export function Table({ name, text, blob, isWhole }) {
  const { data, error } = useLoaded(name, () =>
    text === undefined ? fromParquet(blob) : fromText(text, isWhole, name),
  );
  if (!data) return html`<${Loading} error=${error} />`;
  const rows = data.rows.slice(0, ROWS);
  const width = Math.max(data.header.length, ...rows.map((row) => row.length));
  const columns = [...Array(Math.min(width, COLUMNS)).keys()];
  const classes = columns.map((n) => (rows.every((row) => Number.isFinite(Number(cell(row[n])))) ? "number" : ""));
  const height =
    data.total === rows.length
      ? count(rows.length, "row")
      : `The first ${rows.length} ${data.total ? `of ${count(data.total, "row")}` : "rows"}`;
  return html`<div class="sheet" tabindex="0" role="group" aria-label="The rows of ${name}"><table aria-label=${name}>
      <thead><tr>${columns.map((n) => html`<th class=${classes[n]}>${cell(data.header[n])}</th>`)}</tr></thead>
      <tbody>${rows.map((row) => html`<tr>${columns.map((n) => html`<td class=${classes[n]}>${cell(row[n])}</td>`)}</tr>`)}</tbody>
    </table></div>
    <p class="footnote">${height}${width > COLUMNS && `, with ${COLUMNS} of ${width.toLocaleString()} columns`}</p>`;
}
