// The name that goes with an approval or a deploy. The installation's token does not say who has
// it, so the browser remembers what was last typed. For anybody else the gateway knows the name.
import { TextField } from "./parts.js";
import { session } from "./session.js";
import { html, useState } from "./vendor/libraries.js";

// Returns the name, and the field in which to type it if it can be chosen.
export function useUserName(more) {
  const [name, setName] = useState(localStorage.getItem("name") ?? "");
  if (!session.caller.is_trusted) return [session.caller.name, null];
  const keep = (text) => (localStorage.setItem("name", text), setName(text));
  return [name.trim(), html`<${TextField} id="by" label="Your name" maxlength="256" value=${name} onText=${keep} ...${more} />`];
}
