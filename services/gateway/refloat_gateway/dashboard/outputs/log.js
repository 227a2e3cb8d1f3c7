// An attempt's log. Only its end is fetched, and then each second what is new.
import { noAnswer, request } from "../core/api.js";
import { withoutTerminalCodes } from "../core/format.js";
import { useClock, useLoaded } from "../core/hooks.js";
import { Download, Linked, LoadFault } from "../parts/basics.js";
import { html, useLayoutEffect, useMemo, useRef } from "../vendor/libraries.js";

const SHOWN_BYTES = 300_000;

/** Returns a function that fetches what is new, and gives the end of the log. */
function logReader(path) {
  let [offset, text, isCut, decoder] = [0, "", false, new TextDecoder()];
  return async (signal) => {
    const reply = await request(`${path}&offset=${offset}&tail=${SHOWN_BYTES}`, { signal });
    const bytes = await reply.arrayBuffer().catch(noAnswer);
    const start = Number(reply.headers.get("Refloat-Offset"));
    const hasSkipped = start > offset;
    if (hasSkipped) [text, decoder] = ["", new TextDecoder()];
    offset = start + bytes.byteLength;
    text += decoder.decode(bytes, { stream: true });
    if (hasSkipped || text.length > SHOWN_BYTES) {
      // The first line is only a part, which may begin inside a character or a terminal code.
      [text, isCut] = [text.slice(-SHOWN_BYTES).replace(/^.{0,10000}\n/, ""), true];
    }
    return { text, isCut };
  };
}

export function Log({ path, isRunning }) {
  const read = useMemo(() => logReader(path), [path]);
  const { data, error } = useLoaded(path, read, `${useClock(isRunning ? 1000 : 0)} ${isRunning}`);
  const shown = useMemo(() => data?.text && html`<${Linked} text=${withoutTerminalCodes(data.text)} />`, [data?.text]);
  const view = useRef(/** @type {HTMLElement | null} */ (null));
  const isAtEnd = useRef(true);
  useLayoutEffect(() => void (isAtEnd.current && view.current?.scrollTo(0, view.current.scrollHeight)), [shown]);
  const onScroll = ({ target }) =>
    (isAtEnd.current = target.scrollTop + target.clientHeight >= target.scrollHeight - 20);
  return html`<${LoadFault} error=${error} />
    <pre class="log" ref=${view} tabindex="0" aria-label="Log" onScroll=${onScroll}>${shown || (data && html`<span class="muted">It has printed nothing.</span>`)}</pre>
    ${data?.isCut && html`<div class="footnote"><span>This is the end of it.</span><${Download} path=${path}>Download all<//></div>`}`;
}
