// Routing, by the part of the address after the #. The address holds the page and everything that
// is selected on it, so any view can be shared as a link.
import { address } from "./api.js";

export function current() {
  const [path, query = ""] = location.hash.replace(/^#\/?/, "").split(/\?(.*)/);
  // kfp.Client prints links to runs/details/<id>, and to pipelines by an id that only its API knows.
  const [page, id] = path.replace(/^runs\/details\//, "runs/").replace(/^pipelines\/details\/.*/, "pipelines").split("/");
  return { path, page, id, query: Object.fromEntries(new URLSearchParams(query)) };
}

export const link = (path, query) => `#/${address(path, query)}`;

export const runLink = (id, node) => link(`runs/${id}`, { node });

// A link to a stored version, which is given as name@3.
export function versionLink(reference) {
  const [name, version] = reference.split("@");
  return link(`pipelines/${name}`, { tab: "versions", version });
}

// A link to the current page with some of its query replaced. A null removes that key.
export const changed = (query) => link(current().path, { ...current().query, ...query });

export const go = (href) => location.assign(href);

// Changes the query without adding an entry to the browser's history.
export const swap = (query) => location.replace(changed(query));
