// The name that the user gives with an approval or a deploy. The token does not say who has it, so
// the browser remembers what was last typed.
import { useState } from "./vendor/libraries.js";

export function useUserName() {
  const [name, setName] = useState(localStorage.getItem("name") ?? "");
  return [name, (text) => (localStorage.setItem("name", text), setName(text))];
}
