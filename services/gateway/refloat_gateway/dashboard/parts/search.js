// A search box whose text is a part of the address.
import { current, swap } from "../core/route.js";
import { html, useEffect, useRef, useState } from "../vendor/libraries.js";

const PAUSE_MS = 200;

/** The box keeps its own text. The address follows a moment later, and would undo quick typing. */
export function SearchBox({ value = "", placeholder }) {
  const [text, setText] = useState(value);
  const sent = useRef(value);
  useEffect(() => {
    if (value !== sent.current) setText((sent.current = value));
  }, [value]);
  useEffect(() => {
    const { path } = current();
    function send() {
      if (text !== sent.current && current().path === path) swap({ search: (sent.current = text), offset: null });
    }
    const timer = setTimeout(send, PAUSE_MS);
    return () => clearTimeout(timer);
  }, [text]);
  return html`<input type="search" aria-label="Search" placeholder=${placeholder} value=${text} onInput=${(event) => setText(event.target.value)} />`;
}
