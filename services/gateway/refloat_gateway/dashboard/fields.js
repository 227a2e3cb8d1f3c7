// A form field for each parameter. A value is edited as text, which only the compiler interprets.
import { asShown, edited } from "./text.js";
import { html } from "./vendor/libraries.js";

const MAX_ROWS = 8;

// `typed` is undefined until the user edits the field. From then on even empty text is a value.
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
  return html`
    <div class="name"><label for=${id}><code>${field.name}</code></label> <small>${field.type}</small></div>
    <div>
      <textarea id=${id} class=${typed === undefined ? "" : "edited"} rows=${Math.min(rows, MAX_ROWS)} value=${asShown(text)}
        spellcheck=${false} autocapitalize="off" autocomplete="off" placeholder=${!isUnset ? "empty" : field.required ? "required" : "not set"}
        onInput=${(event) => onType(edited(text, event.target.value))} onKeyDown=${submitOnEnter}></textarea>
      <small>
        <span>${text.includes("\r") && "Its carriage returns are kept."}</span>
        ${typed !== undefined && html`<button type="button" class="link" aria-label="Reset ${field.name}" onClick=${() => onType(undefined)}>Reset</button>`}
      </small>
    </div>`;
}

export const Fields = ({ fields, edits, onType }) => html`<div class="fields parameters">
  ${fields.map((field) => html`<${Field} key=${field.name} field=${field} typed=${edits.get(field.name)} onType=${(text) => onType(field.name, text)} />`)}
</div>`;
