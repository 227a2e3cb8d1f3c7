// A form field for each parameter. A value is edited as text, which only the services interpret.
import { asShown, edited } from "./text.js";
import { html } from "./vendor/libraries.js";

const MAX_ROWS = 8;

// The options go by their positions, because empty text can be a choice too.
const Choice = ({ field, text, onType, ...shared }) => html`<select ...${shared} value=${field.choices.indexOf(text)} onChange=${(event) => onType(field.choices[event.target.value])}>
  ${field.text === null && html`<option value="-1">${field.required ? "required" : "not set"}</option>`}
  ${field.choices.map((choice, n) => html`<option value=${n}>${choice}</option>`)}
</select>`;

// A field has a name, a type, `required` and `text`, and may have `choices`, a `description` and a
// `fault`. `typed` is undefined until the user edits the field. From then on even empty text is a
// value.
function Field({ field, typed, onType }) {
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
  const shared = { id, class: typed === undefined ? "" : "edited", "aria-invalid": Boolean(field.fault) };
  return html`
    <div class="name"><label for=${id}><code>${field.name}</code></label> <small>${field.type}</small></div>
    <div>
      ${field.choices?.length > 0 ? html`<${Choice} ...${shared} field=${field} text=${typed ?? field.text} onType=${onType} />` : html`<textarea ...${shared} rows=${Math.min(rows, MAX_ROWS)} value=${asShown(text)}
        spellcheck=${false} autocapitalize="off" autocomplete="off" placeholder=${!isUnset ? "empty" : field.required ? "required" : "not set"}
        onInput=${(event) => onType(edited(text, event.target.value))} onKeyDown=${submitOnEnter}></textarea>`}
      ${field.fault && html`<p class="misfit" role="alert">${field.fault}</p>`}
      <small>
        <span>${field.description} ${text.includes("\r") && "Its carriage returns are kept."}</span>
        ${typed !== undefined && html`<button type="button" class="link" aria-label="Reset ${field.name}" onClick=${() => onType(undefined)}>Reset</button>`}
      </small>
    </div>`;
}

export const Fields = ({ fields, edits, onType }) => html`<div class="fields parameters">
  ${fields.map((field) => html`<${Field} key=${field.name} field=${field} typed=${edits.get(field.name)} onType=${(text) => onType(field.name, text)} />`)}
</div>`;
