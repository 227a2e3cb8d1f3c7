// A form field for each parameter. A value is edited as text, which only the services interpret.
import { sentence } from "../core/format.js";
import { Prose } from "../parts/basics.js";
import { html } from "../vendor/libraries.js";
import { asShown, edited } from "./text.js";

const MAX_ROWS = 8;

/** The label and the input of one line of text, for a grid of the class `fields`. */
export const TextField = ({ id, label, ...more }) =>
  html`<label for=${id}>${label}</label><input id=${id} autocomplete="off" ...${more} />`;

/** The options go by their positions, because empty text can be a choice too. */
function Choice({ field, text, onType, ...shared }) {
  const chosen = field.choices.indexOf(text);
  const unchosen = text ?? (field.required ? "required" : "not set");
  return html`<select ...${shared} value=${chosen} onChange=${(event) => onType(field.choices[event.target.value])}>
    ${(chosen < 0 || field.text === null) && html`<option value="-1">${chosen < 0 ? unchosen : "not set"}</option>`}
    ${field.choices.map((choice, n) => html`<option value=${n}>${choice}</option>`)}
  </select>`;
}

/**
 * `typed` is undefined until the user edits the field. From then on even empty text is a value.
 * @param {{ field: Field, typed?: string, fault?: Api["Problem"], onType: (text?: string) => void }} props
 */
function OneField({ field, typed, fault, onType }) {
  const text = typed ?? field.text ?? "";
  const rows = asShown(text).split("\n").length;
  const isUnset = typed === undefined && field.text === null;
  const isBlock = rows > 1 || /[\r\n]/.test(field.text ?? "") || ["list", "map", "json"].includes(field.type);
  function submitOnEnter(event) {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing || isBlock) return;
    event.preventDefault();
    event.target.form.requestSubmit();
  }
  const id = `param-${field.name}`;
  function reset() {
    document.getElementById(id)?.focus();
    onType(undefined);
  }
  const shared = {
    id,
    class: typed === undefined ? "" : "edited",
    "aria-invalid": Boolean(fault),
    "aria-describedby": `about-${id}`,
  };
  const placeholder = !isUnset ? "empty" : field.required ? "required" : "not set";
  return html`
    <div class="name"><label for=${id}><code>${field.name}</code></label> <small>
      ${field.type} ${typed !== undefined && html`<button type="button" class="link" aria-label="Reset ${field.name}" onClick=${reset}>Reset</button>`}
    </small></div>
    <div>
      ${
        field.choices.length > 0
          ? html`<${Choice} ...${shared} field=${field} text=${typed ?? field.text} onType=${onType} />`
          : html`<textarea ...${shared} rows=${Math.min(rows, MAX_ROWS)} value=${asShown(text)} placeholder=${placeholder}
          spellcheck=${false} autocapitalize="off" autocomplete="off"
          onInput=${(event) => onType(edited(text, event.target.value))} onKeyDown=${submitOnEnter}></textarea>`
      }
      <div id="about-${id}">
        ${fault && html`<p class="misfit"><${Prose} text=${`${sentence(fault.message)}. ${fault.fix}`} /></p>`}
        <small>
          <span>${field.description} ${text.includes("\r") && "Its carriage returns are kept."}</span>
        </small>
      </div>
    </div>`;
}

/** @param {{ fields: Field[], typed: Map<string, string>, faults: Map<unknown, Api["Problem"]>, onType: Function }} props */
export const Fields = ({ fields, typed, faults, onType }) => html`<div class="fields parameters">
  ${fields.map((field) => html`<${OneField} key=${field.name} field=${field} typed=${typed.get(field.name)} fault=${faults.get(field)} onType=${(text) => onType(field.name, text)} />`)}
</div>`;
