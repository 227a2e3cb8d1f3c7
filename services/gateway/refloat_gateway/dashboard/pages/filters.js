// The filters of the list of runs, which are all kept in the page's address.
import { useClock, useData } from "../core/hooks.js";
import { paths } from "../core/paths.js";
import { allOf, changed, swap } from "../core/route.js";
import { isTeam } from "../core/session.js";
import { BriefTime, StateFilter } from "../parts/basics.js";
import { SearchBox } from "../parts/search.js";
import { html, useEffect, useRef, useState } from "../vendor/libraries.js";

const STATES = ["running", "succeeded", "failed", "cancelled", "rejected", "pending"];
const KEYS = ["search", "name", "pipeline", "state", "label", "by", "since", "from", "to", "waiting"];

const set = (query) => swap({ ...query, offset: null });

/** The start of a day in the browser's zone, or of so many days later. */
function startOf(date, days = 0) {
  const time = new Date(`${date}T00:00`);
  time.setDate(time.getDate() + days);
  return Number.isNaN(+time) ? undefined : time.toISOString();
}

/**
 * The filters in the address, as the API takes them.
 * @param {Query} query
 */
export const filtersOf = ({ search, name, pipeline, state, by, waiting, since, from, to }) => ({
  search,
  name,
  pipeline,
  state,
  by,
  waiting,
  label: allOf("label"),
  since: from ? startOf(from) : since,
  until: to && startOf(to, 1),
});

/** @param {Query} query */
export const isFiltered = (query) => KEYS.some((key) => query[key]);

function Choice({ label, name, chosen = "", choices = [] }) {
  return html`<select aria-label=${label} value=${chosen} onChange=${(event) => set({ [name]: event.target.value })}>
    <option value="">Any ${label.toLowerCase()}</option>
    ${[...new Set([...choices, chosen])]
      .filter(Boolean)
      .sort()
      .map((each) => html`<option value=${each}>${each}</option>`)}
  </select>`;
}

function LabelFilter({ choices = [] }) {
  const [text, setText] = useState("");
  const labels = allOf("label");
  function add(event) {
    event.preventDefault();
    if (text.trim()) set({ label: [...new Set([...labels, text.trim()])] });
    setText("");
  }
  return html`<form onSubmit=${add}>
      <input aria-label="Label" placeholder="Label, or label=value" list="labels" value=${text} onInput=${(event) => setText(event.target.value)} onChange=${add} />
      <datalist id="labels">${choices.map((each) => html`<option value=${each} />`)}</datalist>
    </form>
    ${labels.map((label) => html`<a class="tag" aria-label="Remove the filter ${label}" href=${changed({ label: labels.filter((other) => other !== label), offset: null })}>${label} ✕</a>`)}`;
}

/** The input follows the address only while it lacks the focus, or a half-typed year would be undone. */
function Day({ label, name, value = "" }) {
  const input = useRef(/** @type {HTMLInputElement | null} */ (null));
  useEffect(() => {
    if (input.current && input.current !== document.activeElement) input.current.value = value;
  }, [value]);
  const onChange = ({ target }) => set({ [name]: /^[12]/.test(target.value) ? target.value : null });
  return html`<label>${label} <input type="date" ref=${input} onChange=${onChange} /></label>`;
}

/** @param {{ query: Query, isOfOnePipeline: boolean }} props */
export function Filters({ query, isOfOnePipeline }) {
  const { data: choices } = useData(paths.choices(), useClock(15_000));
  const cleared = changed({ ...Object.fromEntries(KEYS.map((key) => [key, null])), offset: null });
  return html`<div class="toolbar">
      <${SearchBox} value=${query.search} placeholder="Search by id or name" />
      <${StateFilter} states=${STATES} chosen=${query.state} reset=${{ offset: null }} />
    </div>
    <div class="filters" tabindex="-1" role="group" aria-label="Filters">
      ${!isOfOnePipeline && html`<${Choice} label="Pipeline" name="name" chosen=${query.name} choices=${choices?.names} />`}
      ${(isTeam() || query.by || (choices?.submitters.length ?? 0) > 1) && html`<${Choice} label="Submitter" name="by" chosen=${query.by} choices=${choices?.submitters} />`}
      <${LabelFilter} choices=${choices?.labels} />
      <${Day} label="From" name="from" value=${query.from} /><${Day} label="To" name="to" value=${query.to} />
      ${query.since && !query.from && html`<a class="tag" href=${changed({ since: null, offset: null })}>since <${BriefTime} at=${query.since} /> ✕</a>`}
      <label><input type="checkbox" checked=${query.waiting === "true"} onChange=${(event) => set({ waiting: event.target.checked || null })} /> Needs approval</label>
      ${isFiltered(query) && html`<a href=${cleared}>Clear the filters</a>`}
    </div>`;
}
