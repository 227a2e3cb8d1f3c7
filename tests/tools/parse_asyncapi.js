// Prints the errors that AsyncAPI's own parser finds in the document on standard input, as JSON.

import { readFileSync } from "node:fs";
import { Parser } from "@asyncapi/parser";

const { document, diagnostics } = await new Parser().parse(readFileSync(0, "utf8"));
const errors = diagnostics.filter((each) => each.severity === 0);
const addresses = document?.channels().all().map((each) => each.address());
console.log(JSON.stringify({ addresses, errors: errors.map((each) => `${each.path.join(".")}: ${each.message}`) }));
