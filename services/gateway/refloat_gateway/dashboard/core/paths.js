// The paths of the gateway's routes. Those that pages read carry the type of their answer.

/** A path with a query. An empty value is left out, and a list repeats its key. */
export function address(path, query = {}) {
  const pairs = Object.entries(query).flatMap(([key, values]) => [values].flat().map((value) => [key, value]));
  const given = pairs.filter(([, value]) => value !== null && value !== undefined && value !== "");
  return given.length ? `${path}?${new URLSearchParams(given)}` : path;
}

export const runPath = (id, rest = "", query = {}) => address(`runs/${encodeURIComponent(id)}${rest}`, query);

export const pipelinePath = (name, rest = "", query = {}) =>
  address(`pipelines/${encodeURIComponent(name)}${rest}`, query);

export const paths = {
  /** @type {() => Path<Api["Whoami"]>} */
  me: () => "me",
  /** @type {() => Path<{ oidc: boolean }>} */
  auth: () => "auth",
  /** @type {(query: object) => Path<Api["Attention"]>} */
  attention: (query) => address("attention", query),
  /** @type {() => Path<Record<string, "interrupted" | "stuck">>} */
  halted: () => "halted",
  /** @type {(roles: string[]) => Path<string[]>} */
  absences: (role) => address("absences", { role }),
  /** @type {() => Path<string[]>} */
  whyNothingFires: () => "absences/triggers",
  /** @type {(query: object) => Path<Api["RunPage"]>} */
  runs: (query) => address("runs", query),
  /** @type {() => Path<Api["Choices"]>} */
  choices: () => "choices",
  /** @type {(ids: string[]) => Path<Api["Comparison"]>} */
  compare: (run) => address("compare", { run }),
  /** @type {(id: string) => Path<Api["RunOverview"]>} */
  run: (id) => runPath(id, "", { nodes: false }),
  /** @type {(id: string) => Path<string>} */
  source: (id) => runPath(id, "/source"),
  /** @type {(id: string, query: object) => Path<Api["NodePage"]>} */
  nodes: (id, query) => runPath(id, "/nodes", query),
  /** @type {(id: string) => Path<Api["WaitingApproval"][]>} */
  approvals: (id) => runPath(id, "/approvals"),
  /** @type {(id: string, node: string) => Path<Api["NodeDetail"]>} */
  node: (id, node) => runPath(id, "/node", { node }),
  /** @type {(id: string, node: string) => Path<Record<string, string>>} */
  media: (id, node) => runPath(id, "/media", { node }),
  /** @type {(id: string, node: string) => Path<Api["Leaderboard"]>} */
  trials: (id, node) => runPath(id, "/trials", { node }),
  /** @type {(id: string, query: object) => Path<Api["Reports"]>} */
  reports: (id, query) => runPath(id, "/reports", query),
  /** @type {(id: string, query: object) => Path<Api["Lineage"]>} */
  lineage: (id, query) => runPath(id, "/lineage", query),
  /** @type {(id: string, uri: string) => Path<Api["Listing"]>} */
  files: (id, uri) => runPath(id, "/artifact/files", { uri }),
  /** @type {(query: object) => Path<Api["PipelinePage"]>} */
  pipelines: (query) => address("pipelines", query),
  /** @type {(name: string) => Path<Api["StoredPipeline"]>} */
  pipeline: (name) => pipelinePath(name),
  /** @type {(name: string, version: string) => Path<string>} */
  pipelineSource: (name, version) => pipelinePath(name, "/source", { version }),
  /** @type {() => Path<Api["Pools"]>} */
  pools: () => "pools",
  /** @type {(query: object) => Path<Api["AuditPage"]>} */
  audit: (query) => address("audit", query),
};
