// Shows Markdown. Its tokens become elements directly, so HTML in it stays text.
import { useLoaded } from "../core/hooks.js";
import { ExternalLink, Loading } from "../parts/basics.js";
import { h, html } from "../vendor/libraries.js";

function Picture({ address, alt, resolve }) {
  const { data } = useLoaded(address, async () =>
    address.startsWith("data:image/") ? address : resolve && resolve(address),
  );
  // The page may load nothing from another host, so such a picture is a link.
  return data ? html`<img src=${data} alt=${alt} />` : html`<${Link} href=${address}>${alt || address}<//>`;
}

const Link = ({ href, children }) =>
  /^https?:\/\//.test(href) ? html`<${ExternalLink} href=${href}>${children}<//>` : children;

function leaf(token, resolve) {
  if (token.type === "inline") return elementsOf(token.children, resolve);
  if (token.type === "image")
    return html`<${Picture} address=${token.attrGet("src")} alt=${token.content} resolve=${resolve} />`;
  if (token.block && token.tag === "code") return html`<pre>${token.content}</pre>`;
  if (token.type === "softbreak") return " ";
  return token.tag ? h(token.tag, null, token.content || undefined) : token.content;
}

/** The tokens are a flat list, in which one opens an element and another closes it. */
function elementsOf(tokens, resolve) {
  /** @type {{ token?: any, children: any[] }[]} */
  const open = [{ children: [] }];
  for (const token of tokens) {
    if (token.nesting > 0) {
      open.push({ token, children: [] });
      continue;
    }
    const closed = token.nesting < 0 ? open.pop() : undefined;
    open[open.length - 1].children.push(closed ? wrap(closed.token, closed.children) : leaf(token, resolve));
  }
  return open[0].children;
}

function wrap(token, children) {
  if (token.hidden) return children;
  if (token.tag === "a") return html`<${Link} href=${token.attrGet("href")}>${children}<//>`;
  return h(
    token.tag,
    { style: token.attrGet("style") ?? undefined, start: token.attrGet("start") ?? undefined },
    children,
  );
}

export function Markdown({ name, text, resolve }) {
  const { data, error } = useLoaded(name, async () => {
    const { MarkdownIt } = await import("../vendor/formats.js");
    return new MarkdownIt({ html: false, linkify: true }).parse(text, {});
  });
  if (!data) return html`<${Loading} error=${error} />`;
  return html`<div class="markdown" tabindex="0" role="group" aria-label=${name}>${elementsOf(data, resolve)}</div>`;
}
