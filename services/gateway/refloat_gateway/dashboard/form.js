// The form of Submit and of Retry.
//
// It keeps one rule: what is sent is the very body that was checked, and a verdict is shown, and the
// button works, only while nothing has been changed since that check was asked for.
import { isUnanswered, post, useAction } from "./api.js";
import { useDraft } from "./draft.js";
import { Editor, selectLine } from "./editor.js";
import { Fields } from "./fields.js";
import { base64 } from "./files.js";
import { Fault } from "./parts.js";
import { html, useEffect, useMemo, useRef, useState } from "./vendor/libraries.js";

const PAUSE_MS = 250;

// Calls `ask` once `inputs` have been left alone for a moment, unless it is false. `current` is
// { data } or { error } for these very inputs, or undefined. `latest` is the last data of any.
function useAnswer(ask, inputs) {
  const question = useMemo(() => ({}), inputs);
  const [answer, setAnswer] = useState({});
  useEffect(() => {
    if (!ask) return;
    let wanted = true;
    const timer = setTimeout(async () => {
      const outcome = await ask().then((data) => ({ data }), (error) => ({ error }));
      if (wanted) setAnswer((last) => ({ question, outcome, latest: outcome.data ?? last.latest }));
    }, answer.question ? PAUSE_MS : 0);
    return () => ((wanted = false), clearTimeout(timer));
  }, [question]);
  return { current: answer.question === question ? answer.outcome : undefined, latest: answer.latest };
}

// The caller gives:
//   runId     the run to retry, if any
//   original  the text that the editor begins with; without it there is no editor
//   settings  the values of the caller's own fields, which are its children
//   check     ({ code, params, backend }) => a verdict: { body, ready, problems, ... }
//   show      (verdict, selectLine) => what to show of it
//   label     (verdict or undefined) => the text of the button
//   send      (the verdict's body) => a promise
//   obstacle  why nothing can be sent at present, if that is so
export function PipelineForm({ runId, original, withFields = true, settings, check, show, label, send, obstacle, onBack, children }) {
  const [draft, actions] = useDraft();
  const [round, setRound] = useState(0);
  const [act, { busy, error }] = useAction();
  const [element, textarea, sent] = [useRef(), useRef(), useRef()];
  const { source, beside, edits } = draft;
  const faults = [obstacle, draft.pipeline?.fault, ...beside.map((each) => each.fault)].filter(Boolean);
  const isBlank = !runId && !source?.trim();
  const canAsk = !isBlank && !faults.length && !draft.reading;

  const describe = () => post("form", {
    run_id: runId,
    source,
    backend: settings.backend || null,
    chosen: Object.fromEntries(beside.map(({ name, bytes }) => [name, { base64: base64(bytes) }])),
  });
  const form = useAnswer(canAsk && describe, [canAsk, source, beside, settings.backend, round]);
  const described = form.current?.data;
  // An edit whose parameter has left the source is not sent, but is kept for when it comes back.
  const params = () => Object.fromEntries(described.fields.filter(({ name }) => edits.has(name)).map(({ name }) => [name, edits.get(name)]));
  const checked = useAnswer(described && (() => check({ ...described, params: params() })), [described, edits, JSON.stringify(settings)]);
  const verdict = checked.current?.data;
  const failure = form.current?.error ?? checked.current?.error;
  const fields = withFields && !isBlank ? (form.latest?.fields ?? []) : [];

  useEffect(() => void (runId && !original && element.current.querySelector("textarea")?.focus()), [fields.length > 0]);

  const askAgain = () => setRound((n) => n + 1);
  const sendChecked = act(async () => {
    sent.current = [draft, JSON.stringify(settings)];
    if (await actions.noticeChanges()) return;
    await send(verdict.body).catch((error) => {
      // Without an answer the same body must be sent again. After a refusal its verdict is in doubt.
      if (isUnanswered(error)) error.message += " The request may have arrived. You can send it again: it is carried out only once.";
      else askAgain();
      throw error;
    });
  });
  // Enter submits even while the button is disabled, and must not then take the focus from the field.
  const submit = (event) => (verdict?.ready ? sendChecked(event) : event.preventDefault());
  const isAsSent = sent.current?.[0] === draft && sent.current[1] === JSON.stringify(settings);
  const refusal = isAsSent && !obstacle && error?.code !== "changed" && !failure && error;

  return html`<form ref=${element} onSubmit=${submit}><fieldset class="split" disabled=${busy}>
    ${original !== undefined && html`<${Editor} source=${source ?? original} textarea=${textarea} problems=${(verdict ?? failure)?.problems ?? []}
      chosen=${beside} inherited=${form.latest?.inherited ?? []}
      onSource=${actions.setSource} onPipeline=${actions.setPipeline} onBeside=${actions.addBeside} onRemove=${actions.removeBeside} />`}
    <div class=${runId ? "" : "card panel"}>
      ${children}
      ${fields.length > 0 && html`<h2>Parameters</h2><${Fields} fields=${fields} edits=${edits} onType=${actions.type} />`}
      ${faults.map((message) => html`<${Fault} error=${{ message }} />`)}
      <${Fault} error=${failure || refusal} />
      <div role="status">
        ${verdict ? show(verdict, (line) => selectLine(textarea.current, line)) : canAsk && !failure && html`<p class="banner">Checking…</p>`}
      </div>
      <div class="actions">
        ${failure && failure.code !== "invalid" && html`<button type="button" onClick=${askAgain}>Check again</button>`}
        ${onBack && html`<button type="button" onClick=${onBack}>Back</button>`}
        <button class="primary" disabled=${!verdict?.ready}>${label(verdict)}</button>
      </div>
    </div>
  </fieldset></form>`;
}
