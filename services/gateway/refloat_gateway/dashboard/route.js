// All that a page shows is in its address, so any link can be shared.
import { address } from "./api.js";

export function current() {
  const [path, query = ""] = location.hash.replace(/^#\/?/, "").split(/\?(.*)/);
  // kfp.Client prints links to runs/details/<id>.
  const [page, id] = path.replace(/^runs\/details\//, "runs/").split("/");
  return { path, page, id, query: Object.fromEntries(new URLSearchParams(query)) };
}

export const link = (path, query) => `#/${address(path, query)}`;

export const changed = (query) => link(current().path, { ...current().query, ...query });

export const go = (href) => location.assign(href);

export const swap = (query) => location.replace(changed(query));
