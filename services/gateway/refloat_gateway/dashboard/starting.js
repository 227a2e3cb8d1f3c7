// The dialogs that start a stored pipeline's runs: one run, a backfill, and an event.
import { pipelinePath, useAction, useChange } from "./api.js";
import { PipelineForm, checkAt } from "./form.js";
import { noticeOf } from "./notice.js";
import { Dialog, Fault, Problems, TextField } from "./parts.js";
import { go, runLink } from "./route.js";
import { html, useState } from "./vendor/libraries.js";

const show = ({ valid, problems }) => !valid && html`<div class="banner failed"><${Problems} problems=${problems} /></div>`;

// `pipeline` has the version's number, so a deploy meanwhile does not change what is run.
export function RunDialog({ pipeline, onClose }) {
  const [priority, setPriority] = useState("");
  const submit = useChange();
  const send = async (body) => go(runLink((await submit("runs", { ...body, priority: priority.trim() || null })).run_id));
  return html`<${Dialog} title="Run ${pipeline}" onClose=${onClose}>
    <${PipelineForm} pipeline=${pipeline} settings=${{ priority }} check=${({ params }) => checkAt("check", { pipeline, params })}
      show=${show} label=${() => "Run it"} send=${send} onBack=${onClose}>
      <div class="fields"><${TextField} id="priority" label="Priority" placeholder="as deployed" value=${priority} onText=${setPriority} /></div>
    <//>
  <//>`;
}

// `send` returns the notice to show once the dialog has closed.
function RequestDialog({ title, label, send, onClose, onDone, children }) {
  const [act, { busy, error }] = useAction();
  return html`<${Dialog} title=${title} onClose=${onClose}><form onSubmit=${act(() => send().then(onDone))}><fieldset disabled=${busy}>
    ${children}
    <${Fault} error=${error} />
    <div class="actions"><button type="button" onClick=${onClose}>Back</button><button class="primary">${label}</button></div>
  </fieldset></form><//>`;
}

export function BackfillDialog({ name, zones, ...handlers }) {
  const [start, setStart] = useState("");
  const [end, setEnd] = useState("");
  const change = useChange();
  const send = async () => noticeOf(await change(pipelinePath(name, "/backfill"), { start: start.trim(), end: end.trim() }), `Backfilling ${name}.`);
  return html`<${RequestDialog} title="Backfill ${name}" label="Start the backfill" send=${send} ...${handlers}>
    <p>Each scheduled time in the span is run, unless the latest version has a run for it. Give dates or times, in ${zones.join(" and ")}. A date alone is its whole day.</p>
    <div class="fields">
      <${TextField} id="start" label="From" required placeholder="2026-03-01" value=${start} onText=${setStart} />
      <${TextField} id="end" label="To" required placeholder="2026-03-07T12:00" value=${end} onText=${setEnd} />
    </div>
  <//>`;
}

// The data goes as it was typed, because JavaScript would round its large integers.
export function EventDialog({ name, ...handlers }) {
  const [data, setData] = useState("{}");
  const change = useChange();
  const send = async () => noticeOf(await change(`events/${name}`, data), `Sent the event ${name}.`);
  return html`<${RequestDialog} title="Send the event ${name}" label="Send it" send=${send} ...${handlers}>
    <p>It fires every trigger that waits for it, in other pipelines too.</p>
    <div class="fields">
      <label for="data">Data, as JSON</label>
      <textarea id="data" rows="6" spellcheck=${false} value=${data} onInput=${(event) => setData(event.target.value)}></textarea>
    </div>
  <//>`;
}
