// What is said of a node in a few words, wherever it is listed.
import { briefTime, took } from "../core/format.js";
import { State } from "../parts/basics.js";
import { createContext, html, useContext } from "../vendor/libraries.js";

/** Whether nothing is running the run. Its journal then still says that some nodes are running. */
export const IsInterrupted = createContext(false);

/**
 * The attempt that led to the node's present state. A retry may have skipped the node or found its
 * result in the cache, and the earlier attempts then say nothing about it.
 * @param {Api["Node"]} node
 */
export const presentAttempt = (node) =>
  node.cached_from || node.state === "skipped" ? undefined : node.attempts.at(-1);

/** @param {{ node: Api["Node"] }} props */
export function NodeState({ node }) {
  const isInterrupted = useContext(IsInterrupted);
  if (isInterrupted && node.state === "running") return html`<${State} state="paused" label="interrupted" />`;
  return html`<${State} state=${node.trial?.state === "stopped" ? "stopped" : node.state} />`;
}

/** @param {{ node: Api["Node"] }} props */
export function Remark({ node }) {
  const isInterrupted = useContext(IsInterrupted);
  if (node.waits_for === "sleep") return `until ${briefTime(node.until)}`;
  if (node.waits_for) return node.waits_for === "pool" ? "for a pool" : "for approval";
  const last = presentAttempt(node);
  const time = last && (last.finished_at || !isInterrupted) && took(last.started_at, last.finished_at);
  const origin = node.state === "succeeded" && (node.cached_from ? "cached" : node.kept && "kept");
  const tries = last && node.attempts.length > 1 && `${node.attempts.length} attempts`;
  return [origin || time, tries, node.tolerated && "allowed"].filter(Boolean).join(" · ");
}
