// Routing, by the part of the address after the #. The address holds the page and everything that
// is selected on it, so any view can be shared as a link.
import { address } from "./paths.js";

export function current() {
  const [path, text = ""] = location.hash.replace(/^#\/?/, "").split(/\?(.*)/);
  // kfp.Client prints links to runs/details/<id>, and to pipelines by an id that only its API knows.
  const [page, id] = path
    .replace(/^runs\/details\//, "runs/")
    .replace(/^pipelines\/details\/.*/, "pipelines")
    .split("/");
  const pairs = new URLSearchParams(text);
  return { path, page, id, pairs, query: /** @type {Query} */ (Object.fromEntries(pairs)) };
}

/** Each value of a key that the address may repeat. */
export const allOf = (key) => current().pairs.getAll(key);

export const link = (path, query = {}) => `#/${address(path, query)}`;

/** What a run's address needs in order to show a node in the graph, and to open its panel. */
export function showing(node) {
  const place = Number(node.match(/\[(\d+)\]$/)?.[1] ?? 0);
  const parent = node.replace(/(^|\/|\[)[^/[]*$/, "");
  return { in: parent, node, offset: place - (place % NODES_IN_A_PAGE) || null };
}

export const NODES_IN_A_PAGE = 100;

export const runLink = (id, node = /** @type {string | null | undefined} */ (null)) =>
  link(`runs/${id}`, node ? showing(node) : {});

/** A link to a stored version, which is given as name@3. */
export function versionLink(reference) {
  const [name, version] = reference.split("@");
  return link(`pipelines/${name}`, { tab: "versions", version });
}

/** A link to the current page with some of its query replaced. A null removes that key. */
export function changed(query) {
  const { path, pairs } = current();
  return link(path, { ...Object.fromEntries([...pairs.keys()].map((key) => [key, pairs.getAll(key)])), ...query });
}

/** A link that opens a node's panel on the current tab. */
export const opening = (node) => changed({ node, attempt: null, view: null });

export const go = (href) => location.assign(href);

/** Changes the query without adding an entry to the browser's history. */
export const swap = (query) => location.replace(changed(query));
