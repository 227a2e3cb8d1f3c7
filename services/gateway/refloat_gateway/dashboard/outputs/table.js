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
  const isTabbed = /\.tsv$/i.test(name);
  const lines = text.replace(/\r\n?/g, "\n"); // The parser expects every line to end as the first does.
  const parse = (quoteChar) => Papa.parse(lines, { skipEmptyLines: true, delimiter: isTabbed ? "\t" : "", quoteChar });
  const quoted = parse('"');
  // Some programs quote the cells of a TSV file, and for others a quote is a character like any other.
  const { data, errors } =
    isTabbed && quoted.errors.some(({ code }) => code === "InvalidQuotes") ? parse("\0") : quoted;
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
  const { parquetMetadata, parquetReadObjects, unzstd } = await import("../vendor/formats.js");
  const file = await blob.arrayBuffer();
  try {
    const metadata = parquetMetadata(file);
    const records = await parquetReadObjects({
      file,
      metadata,
      rowEnd: ROWS,
      compressors: { ZSTD: (bytes) => unzstd(bytes) },
    });
    const header = Object.keys(records[0] ?? {});
    const columns = header.map((name) => metadata.schema.find((each) => each.name === name));
    const rows = records.map((record) => header.map((name, n) => asStored(record[name], columns[n])));
    return { header, rows, total: Number(metadata.num_rows) };
  } catch (error) {
    return refuse(`It cannot be read as Parquet here (${error.message}). Download it.`);
  }
}

/** JavaScript has neither a date without a time nor a float of 32 bits, and would add digits. */
function asStored(value, column) {
  if (column?.converted_type === "DATE" && value instanceof Date) return value.toISOString().slice(0, 10);
  if (column?.type !== "FLOAT" || typeof value !== "number") return value;
  return [6, 7, 8, 9].map((digits) => +value.toPrecision(digits)).find((each) => Math.fround(each) === value) ?? value;
}

function cell(value) {
  if (value instanceof Date) return value.toISOString();
  const isNested = typeof value === "object" && value !== null;
  return cut(
    isNested
      ? JSON.stringify(value, (_, part) => (typeof part === "bigint" ? JSON.rawJSON(`${part}`) : part))
      : `${value ?? ""}`,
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
