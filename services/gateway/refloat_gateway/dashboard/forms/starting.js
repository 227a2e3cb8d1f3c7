// The dialogs that start a stored pipeline's runs: one run, a backfill, and an event.
import { pipelinePath } from "../core/paths.js";
import { go, runLink } from "../core/route.js";
import { Dialog } from "../parts/dialogs.js";
import { noticeOf } from "../parts/notice.js";
import { html } from "../vendor/libraries.js";
import { TextField } from "./fields.js";
import { Form } from "./form.js";
import { useMemory } from "./memory.js";
import { PipelineForm, checkAt } from "./pipeline_form.js";

/** `pipeline` has the version's number, so a deploy meanwhile does not change what is run. */
export function RunDialog({ pipeline, onClose }) {
  const memory = useMemory(["run", pipeline]);
  const send = async (change, body) =>
    go(runLink((await change("runs", { ...body, priority: memory.given("priority") })).run_id));
  return html`<${Dialog} title="Run ${pipeline}" onClose=${onClose}>
    <${PipelineForm} memory=${memory} pipeline=${pipeline} check=${({ params }) => checkAt("check", { pipeline, params })} label=${() => "Run it"} send=${send} onBack=${onClose}>
      <${TextField} label="Priority" placeholder="as deployed" ...${memory.bind("priority")} />
    <//>
  <//>`;
}

export function BackfillDialog({ name, zones, onClose, onDone }) {
  const memory = useMemory(["backfill", name]);
  const span = { start: memory.given("start"), end: memory.given("end") };
  const send = async (change) =>
    onDone(noticeOf(await change(pipelinePath(name, "/backfill"), span), `Backfilling ${name}.`));
  return html`<${Dialog} title="Backfill ${name}" onClose=${onClose}>
    <p>Each scheduled time in the span is run, unless the latest version has a run for it. Give dates or times, in ${zones.join(" and ")}. A date alone is its whole day.</p>
    <${Form} label="Backfill" memory=${memory} onBack=${onClose} actions=${[{ label: "Start the backfill", isReady: Boolean(span.start && span.end), send }]}>
      <${TextField} label="From" placeholder="2026-03-01" ...${memory.bind("start")} />
      <${TextField} label="To" placeholder="2026-03-07T12:00" ...${memory.bind("end")} />
    <//>
  <//>`;
}

/** The data goes as it was typed, because JavaScript would round its large integers. */
export function EventDialog({ name, onClose, onDone }) {
  const memory = useMemory(["event", name]);
  const send = async (change) =>
    onDone(noticeOf(await change(`events/${name}`, memory.given("data") ?? "{}"), `Sent the event ${name}.`));
  return html`<${Dialog} title="Send the event ${name}" onClose=${onClose}>
    <p>It fires every trigger that waits for it, in other pipelines too.</p>
    <${Form} label="Event" memory=${memory} onBack=${onClose} actions=${[{ label: "Send it", send }]}>
      <label for="data">Data, as JSON</label>
      <textarea rows="6" spellcheck=${false} placeholder="{}" ...${memory.bind("data")}></textarea>
    <//>
  <//>`;
}
