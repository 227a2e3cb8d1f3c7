// Shows a task's HTML, such as a Flyte deck, in a frame that can reach neither this page nor any host.
import { useLoaded } from "../core/hooks.js";
import { LoadFault } from "../parts/basics.js";
import { html, useRef, useState } from "../vendor/libraries.js";

/**
 * The frame cannot fetch the files beside a page, so they are put into it.
 * @param {(address: string) => Promise<string | undefined>} resolve
 */
async function withAssets(text, resolve) {
  const page = new DOMParser().parseFromString(text, "text/html");
  let isChanged = false;
  for (const element of page.querySelectorAll("img[src], script[src], link[rel=stylesheet]")) {
    const attribute = element.tagName === "LINK" ? "href" : "src";
    const data = await resolve(element.getAttribute(attribute) ?? "");
    if (data) element.setAttribute(attribute, data);
    isChanged ||= Boolean(data);
  }
  return isChanged ? `<!doctype html>${page.documentElement.outerHTML}` : text;
}

export function Report({ name, text, resolve }) {
  const { data: page, error } = useLoaded(name, async () => (resolve ? withAssets(text, resolve) : text));
  const frame = useRef(/** @type {HTMLIFrameElement | null} */ (null));
  const [isSent, setSent] = useState(false);
  function send() {
    // Writing the page makes the frame load a second time.
    if (!isSent) frame.current?.contentWindow?.postMessage(page, "*");
    setSent(true);
  }
  return html`<${LoadFault} error=${error} />
    ${
      page !== undefined &&
      html`<div class="report"><iframe ref=${frame} title=${name} sandbox="allow-scripts" src="dashboard/outputs/sandbox.html" onLoad=${send}></iframe></div>
      <p class="footnote">
        <span>It runs in a sandbox, and can load nothing from the network.</span>
        <button class="link" onClick=${() => frame.current?.requestFullscreen()}>Full screen</button>
      </p>`
    }`;
}
