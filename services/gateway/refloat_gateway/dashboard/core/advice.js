// The services word their advice for the command line. This words it for somebody in a browser.

/** @type {[RegExp, string][]} */
const REWORDINGS = [
  [/Pass it: -p \S+/, ""],
  [
    /Give a URI, an absolute path, or with -p the path of something that exists\./,
    "Give a URI, or an absolute path on the executor's machine.",
  ],
  [/A relative path is uploaded from your machine\./, ""],
  [/(with|[Uu]se) --backend kubernetes/, "$1 the back end kubernetes"],
  [/Give it one with --name,/, "Fill in Name,"],
  [/deploy with -p \S+/, "give it a value here."],
  [/name it with --from/, "open it, and choose Rerun from here"],
  [/; --keep keeps it/, ""],
  [/To use the new code: (refloat retry .*)\. To use the old: --as-submitted\./, "To use the new code, run `$1`."],
  [/Its path is relative to this file\. An event carries it in `pipelines`\./, "Choose it under Files beside it."],
  [/`refloat list` shows the runs\./, "It may have been deleted."],
  [/`refloat retry \S+` makes it again/, "Retrying the run makes it again"],
  [/`refloat get RUN --files DIR` gives all files/, "Each run's Source tab has all its files"],
  [/^(\S+ had) -p (\S+), and/, "$1 a value for $2, and"],
  [/Send `Authorization: Bearer.*/, "Sign in again."],
];

export const forBrowser = (text) =>
  REWORDINGS.reduce((result, [pattern, words]) => result.replace(pattern, words), text).trim();
