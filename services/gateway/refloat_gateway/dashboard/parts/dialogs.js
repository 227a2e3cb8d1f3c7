// A modal dialog, and one that asks before something is done.
import { useAction, useFocusReturn } from "../core/hooks.js";
import { html, useLayoutEffect, useRef } from "../vendor/libraries.js";
import { Fault } from "./basics.js";

export function Dialog({ title, onClose, children }) {
  const element = useRef(/** @type {HTMLDialogElement | null} */ (null));
  useFocusReturn();
  useLayoutEffect(() => element.current?.showModal(), []);
  return html`<dialog ref=${element} onClose=${onClose} aria-label=${title}><h2>${title}</h2>${children}</dialog>`;
}

export function Confirm({ title, text, work, onClose }) {
  const [act, { busy, error }] = useAction();
  return html`<${Dialog} title=${title} onClose=${onClose}>
    <p>${text}</p><${Fault} error=${error} />
    <div class="actions">
      <button onClick=${onClose}>Back</button>
      <button class="danger" disabled=${busy} onClick=${act(() => work().then(onClose))}>${title}</button>
    </div>
  <//>`;
}
