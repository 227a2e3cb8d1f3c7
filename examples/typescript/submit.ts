// Submits a run, shows its progress, and then reads a log and an output, with nothing but NATS.

import { createHash, randomUUID } from "node:crypto";
import { jetstream } from "@nats-io/jetstream";
import { connectToRefloat } from "./bus.js";
import type { Commit, LogRequest, Message, OutputRequest, RunSubmitted } from "./messages.js";

const PIPELINE = `
tasks:
  square:
    for_each: [1, 2, 3]
    env: {N: "\${{ item }}"}
    script: echo $((N * N)) > "$REFLOAT_OUTPUTS/result"
    outputs: {result: int}
  report:
    env: {SQUARES: "\${{ tasks.square.outputs.result }}"}
    script: echo writing the report; echo "$SQUARES" > "$REFLOAT_OUTPUTS/text"
    outputs: {text: path}
`;

const nc = await connectToRefloat();
const js = jetstream(nc);
const run_id = `squares-${randomUUID().slice(0, 8)}`;

async function submit(command: RunSubmitted): Promise<void> {
  const replies = nc.subscribe(`refloat.replies.${command.command_id}`, { max: 1, timeout: 30_000 });
  await js.publish("refloat.commands.RunSubmitted", JSON.stringify(command));
  for await (const message of replies) {
    const reply = message.json<Message>();
    if ("code" in reply) throw new Error(`${reply.code}: ${reply.message}`);
  }
}

/** Follows the journal, which unlike the status subjects loses and repeats nothing. */
async function showProgress(): Promise<string> {
  const only = { filter_subjects: `refloat.journal.${run_id}` };
  const commits = await (await js.consumers.get("REFLOAT_JOURNAL", only)).consume();
  const loops = new Map<string, { size: number; done: number }>();
  for await (const commit of commits) {
    for (const event of commit.json<Commit>().events) {
      if (event.type === "NodeExpanded" && "size" in event && event.size !== null) {
        loops.set(event.node_id, { size: event.size, done: 0 });
      } else if (event.type === "NodeFinished" && "node_id" in event) {
        const name = event.node_id?.match(/^(.*)\[\d+\]$/)?.[1] ?? "";
        const loop = loops.get(name);
        console.log(loop ? `${name}: ${++loop.done} of ${loop.size}` : `${event.node_id} finished`);
      } else if (["RunSucceeded", "RunFailed", "RunCancelled", "RunRejected"].includes(event.type)) {
        return event.type;
      }
    }
  }
  throw new Error("the connection closed");
}

/** Asks for one piece after another, until an empty one comes. */
async function read(what: "log" | "output", request: LogRequest | OutputRequest): Promise<Buffer> {
  const pieces: Uint8Array[] = [];
  for (let offset = 0; ; ) {
    const body = JSON.stringify({ ...request, offset });
    const reply = await nc.request(`refloat.read.${what}`, body, { timeout: 30_000 });
    if (reply.headers?.has("Refloat-Error")) throw new Error(reply.string());
    pieces.push(reply.data);
    offset += reply.data.length;
    if (reply.data.length === 0) {
      const [whole, digest] = [Buffer.concat(pieces), reply.headers?.get("Refloat-Digest")];
      const isDamaged = digest && digest !== createHash("sha256").update(whole).digest("hex");
      if (isDamaged) throw new Error(`the ${what} is damaged`);
      return whole;
    }
  }
}

const labels = { customer: process.argv[2] ?? "example" };
await submit({ type: "RunSubmitted", run_id, command_id: randomUUID(), source: PIPELINE, labels });
console.log(`${run_id}: ${await showProgress()}`);
process.stdout.write(`log: ${await read("log", { run_id, node_id: "report" })}`);
process.stdout.write(`output: ${await read("output", { run_id, node_id: "report", output: "text" })}`);
await nc.close();
