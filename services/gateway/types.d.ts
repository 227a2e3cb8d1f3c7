// The types that the dashboard's modules share. scripts/lint-dashboard writes api.d.ts from the
// gateway's own models, so a field that is renamed there fails the check here.
type Api = import("./api").Schemas;

/** The path of a request, which carries the type of its answer. */
type Path<Answer> = string & { answer?: Answer };

/** The part of a page's address that follows the `?`. */
type Query = Record<string, string | undefined>;

/** An error that is shown to people. One from the gateway has its `status` and `code`. */
interface Trouble {
  message: string;
  status?: number;
  code?: string;
  problems?: Api["Problem"][];
}

/** A field of a form. `text` is its value until it is edited, or null if it then has none. */
interface Field {
  name: string;
  type: string;
  required: boolean;
  text: string | null;
  description: string;
  choices: string[];
}

/** What each tab of a run's page is given. `tick` changes whenever the run has. */
interface TabProps {
  run: Api["RunOverview"];
  query: Query;
  tick: number;
}

interface JSON {
  parse(text: string, reviver?: (key: string, value: any, context: { source?: string }) => any): any;
  rawJSON(text: string): object;
  isRawJSON(value: unknown): boolean;
}
