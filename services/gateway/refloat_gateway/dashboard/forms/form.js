// The one form behind Submit, Retry, approvals and the dialogs of a stored pipeline.
//
// It shows the fields, puts each problem under the field that it is about, and sends a request at
// most once, even after a lost reply or a reload.
import { isUnanswered, onlyOnce } from "../core/api.js";
import { useAction } from "../core/hooks.js";
import { Fault, Problems } from "../parts/basics.js";
import { html, useEffect, useRef } from "../vendor/libraries.js";
import { Fields } from "./fields.js";

/** An action throws this if it has not been carried out, and the form's status already says why. */
export class NotSent extends Error {}

/**
 * @typedef {object} Action
 * @property {string} label
 * @property {string} [class]
 * @property {boolean} [isReady] Without it, the button is always enabled.
 * @property {(change: ReturnType<typeof onlyOnce>) => Promise<unknown>} send
 */

/**
 * @param {object} props
 * @param {string} props.label
 * @param {import("./memory.js").Memory} props.memory
 * @param {Action[]} props.actions Enter sends the form only if there is one.
 * @param {Field[]} [props.fields]
 * @param {string} [props.heading] The heading over the fields.
 * @param {Api["Problem"][]} [props.problems] What a check has found in the present input.
 * @param {(line: number) => void} [props.onPick] Shows the line of a problem.
 * @param {unknown} [props.subject] What else the request depends on. A refusal goes when it changes.
 * @param {unknown} [props.beside] What stands beside the fields, which is the editor.
 * @param {unknown} [props.status] What stands between the fields and the buttons.
 * @param {boolean} [props.isCard]
 * @param {boolean} [props.takesFocus]
 * @param {() => void} [props.onBack]
 * @param {unknown} [props.children] The form's own inputs.
 */
export function Form({
  label,
  memory,
  actions,
  fields = [],
  heading,
  problems = [],
  onPick,
  subject,
  beside,
  status,
  isCard,
  takesFocus,
  onBack,
  children,
}) {
  const { edits, settings, source } = memory.typed;
  const [act, { busy, error }] = useAction(JSON.stringify([edits, settings, source, subject]));
  const element = useRef(/** @type {HTMLElement | null} */ (null));
  useEffect(
    () => void (takesFocus && element.current?.querySelector(".parameters")?.querySelector("textarea")?.focus()),
    [fields.length > 0],
  );

  // Sending disables the form, which takes the focus from it. A refusal gives it back.
  const sender = useRef(/** @type {Element | null} */ (null));
  useEffect(() => {
    const target = error && (element.current?.querySelector('[aria-invalid="true"]') ?? sender.current);
    if (target instanceof HTMLElement) target.focus();
  }, [error]);

  /** @param {Action} action */
  const send = (action) =>
    act(async () => {
      sender.current = document.activeElement;
      await action.send(onlyOnce(memory.pending)).catch((error) => {
        if (memory.pending.key && isUnanswered(error))
          error.message += " The request may have arrived. You can send it again: it is carried out only once.";
        throw error;
      });
      memory.forget();
    });
  // Enter submits the form even while its button is disabled. Nothing may be sent then, because
  // sending disables the fields, which takes the focus away from the one being edited.
  const [only] = actions.length === 1 ? actions : [];
  const submit = (event) => (only && only.isReady !== false ? send(only)(event) : event.preventDefault());
  function back() {
    memory.forget();
    onBack?.();
  }

  const typed = new Map(edits);
  // A problem with a parameter that has a value, and was not edited, is in the source.
  const fieldOf = (problem) =>
    fields.find(({ name, text }) => problem.path === `params.${name}` && (typed.has(name) || text === null));
  const faults = new Map([...problems, ...(error?.problems ?? [])].map((problem) => [fieldOf(problem), problem]));
  const [unplaced, refused] = [problems, error?.problems ?? []].map((list) =>
    list.filter((problem) => !fieldOf(problem)),
  );
  return html`<form ref=${element} aria-label=${label} noValidate onSubmit=${submit}><fieldset class="split" disabled=${busy}>
    ${beside}
    <div class=${isCard ? "card panel" : "whole"}>
      ${children && html`<div class="fields">${children}</div>`}
      ${fields.length > 0 && html`${heading && html`<h2>${heading}</h2>`}<${Fields} fields=${fields} typed=${typed} faults=${faults} onType=${memory.edit} />`}
      <${Fault} error=${error && !(error instanceof NotSent) && { message: error.message, problems: refused }} />
      <div role="status">
        ${status}
        ${unplaced.length > 0 && html`<div class="banner failed"><${Problems} problems=${unplaced} onPick=${onPick} /></div>`}
      </div>
      <div class="actions">
        ${onBack && html`<button type="button" onClick=${back}>Back</button>`}
        ${actions.map(
          (
            action,
          ) => html`<button type=${only ? "submit" : "button"} class=${action.class ?? "primary"} disabled=${action.isReady === false}
          onClick=${only ? undefined : send(action)}>${action.label}</button>`,
        )}
      </div>
    </div>
  </fieldset></form>`;
}
