// The form that the Submit page and the dialogs for a retry and for a stored pipeline's run share.
//
// It guarantees that the request which is sent is exactly the one that was checked. As soon as the
// user changes anything, the result of the check is hidden and the button is disabled, until the
// new input has been checked.
import { isUnanswered, post, useAction } from "./api.js";
import { useDraft } from "./draft.js";
import { Editor, selectLine } from "./editor.js";
import { Fields } from "./fields.js";
import { base64 } from "./files.js";
import { Fault } from "./parts.js";
import { html, useEffect, useMemo, useRef, useState } from "./vendor/libraries.js";

const DEBOUNCE_MS = 250;

// A debounced request: calls `ask` once `inputs` have not changed for a moment, unless `ask` is
// false. `current` is { data } or { error } for the present inputs, or undefined until that answer
// comes. `latest` is the last data that came, even if it was for earlier inputs.
function useDebounced(ask, inputs) {
  const question = useMemo(() => ({}), inputs);
  const [answer, setAnswer] = useState({});
  useEffect(() => {
    if (!ask) return;
    let wanted = true;
    const timer = setTimeout(async () => {
      const outcome = await ask().then((data) => ({ data }), (error) => ({ error }));
      if (wanted) setAnswer((last) => ({ question, outcome, latest: outcome.data ?? last.latest }));
    }, answer.question ? DEBOUNCE_MS : 0);
    return () => ((wanted = false), clearTimeout(timer));
  }, [question]);
  return { current: answer.question === question ? answer.outcome : undefined, latest: answer.latest };
}

// Asks `path` whether `body` is valid, and returns the answer as a result for PipelineForm.
export async function checkAt(path, body) {
  const checked = await post(path, body);
  return { ...checked, body, ready: checked.valid };
}

// Its props:
//   runId     the run to retry, if any
//   pipeline  the stored version to run, if any
//   original  the text that the editor begins with; without it there is no editor
//   settings  the values of the caller's own fields, which it passes as children
//   check     ({ code, params, backend }) => a result: { body, ready, problems, ... }
//   show      (result, selectLine) => what to show of that result
//   label     (result or undefined) => the text of the button
//   send      (the result's body) => a promise
//   obstacle  why nothing can be sent at present, if that is so
export function PipelineForm({ runId, pipeline, original, withFields = true, settings, check, show, label, send, obstacle, onBack, children }) {
  const [draft, actions] = useDraft();
  const [round, setRound] = useState(0);
  const [act, { busy, error }] = useAction();
  const [element, textarea, sent] = [useRef(), useRef(), useRef()];
  const { source, beside, edits } = draft;
  const faults = [obstacle, draft.pipeline?.fault, ...beside.map((each) => each.fault)].filter(Boolean);
  const isInDialog = Boolean(runId || pipeline);
  const isBlank = !isInDialog && !source?.trim();
  const canAsk = !isBlank && !faults.length && !draft.reading;

  const describe = () => post("form", {
    run_id: runId,
    pipeline,
    source,
    backend: settings.backend || null,
    chosen: Object.fromEntries(beside.map(({ name, bytes }) => [name, { base64: base64(bytes) }])),
  });
  const form = useDebounced(canAsk && describe, [canAsk, source, beside, settings.backend, round]);
  const described = form.current?.data;
  // If a parameter is removed from the source, its edit is not sent, but is kept in case it returns.
  const params = () => Object.fromEntries(described.fields.filter(({ name }) => edits.has(name)).map(({ name }) => [name, edits.get(name)]));
  const checked = useDebounced(described && (() => check({ ...described, params: params() })), [described, edits, JSON.stringify(settings)]);
  const result = checked.current?.data;
  const failure = form.current?.error ?? checked.current?.error;
  const fields = withFields && !isBlank ? (form.latest?.fields ?? []) : [];

  useEffect(() => void (isInDialog && !original && element.current.querySelector("textarea")?.focus()), [fields.length > 0]);

  const askAgain = () => setRound((n) => n + 1);
  const sendChecked = act(async () => {
    sent.current = [draft, JSON.stringify(settings)];
    if (await actions.noticeChanges()) return;
    await send(result.body).catch((error) => {
      // With no answer, the user must be able to send the same body again. After a refusal, the
      // earlier check may be out of date, so it is made again.
      if (isUnanswered(error)) error.message += " The request may have arrived. You can send it again: it is carried out only once.";
      else askAgain();
      throw error;
    });
  });
  // Enter submits the form even while the button is disabled. Nothing may be sent then, because
  // sending disables the fields, which takes the focus away from the one being edited.
  const submit = (event) => (result?.ready ? sendChecked(event) : event.preventDefault());
  const isAsSent = sent.current?.[0] === draft && sent.current[1] === JSON.stringify(settings);
  const refusal = isAsSent && !obstacle && error?.code !== "changed" && !failure && error;

  return html`<form ref=${element} onSubmit=${submit}><fieldset class="split" disabled=${busy}>
    ${original !== undefined && html`<${Editor} source=${source ?? original} textarea=${textarea} problems=${(result ?? failure)?.problems ?? []}
      chosen=${beside} inherited=${form.latest?.inherited ?? []}
      onSource=${actions.setSource} onPipeline=${actions.setPipeline} onBeside=${actions.addBeside} onRemove=${actions.removeBeside} />`}
    <div class=${isInDialog ? "" : "card panel"}>
      ${children}
      ${fields.length > 0 && html`<h2>Parameters</h2><${Fields} fields=${fields} edits=${edits} onType=${actions.type} />`}
      ${faults.map((message) => html`<${Fault} error=${{ message }} />`)}
      <${Fault} error=${failure || refusal} />
      <div role="status">
        ${result ? show(result, (line) => selectLine(textarea.current, line)) : canAsk && !failure && html`<p class="banner">Checking…</p>`}
      </div>
      <div class="actions">
        ${failure && failure.code !== "invalid" && html`<button type="button" onClick=${askAgain}>Check again</button>`}
        ${onBack && html`<button type="button" onClick=${onBack}>Back</button>`}
        <button class="primary" disabled=${!result?.ready}>${label(result)}</button>
      </div>
    </div>
  </fieldset></form>`;
}
