// The name that goes with an approval or a deploy. The installation's token does not say who has
// it, so the browser remembers what was last typed. For anybody else the gateway knows the name.
import { session } from "../core/session.js";
import { html, useState } from "../vendor/libraries.js";
import { TextField } from "./fields.js";

/** Returns the name, and the field in which to type it if it can be chosen. */
export function useUserName(more = {}) {
  const [name, setName] = useState(localStorage.getItem("name") ?? "");
  if (!session.caller.is_trusted) return [session.caller.name, null];
  function keep({ target }) {
    localStorage.setItem("name", target.value);
    setName(target.value);
  }
  return [
    name.trim(),
    html`<${TextField} id="by" label="Your name" maxlength="256" value=${name} onInput=${keep} ...${more} />`,
  ];
}
