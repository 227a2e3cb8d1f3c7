// Prints the end of each run that it has not printed before, as a billing service would bill it.

import { AckPolicy, jetstream, jetstreamManager } from "@nats-io/jetstream";
import { type CloudEvent, HTTP } from "cloudevents";
import { connectToRefloat } from "./bus.js";
import type { RunEnded } from "./messages.js";

const nc = await connectToRefloat();
// The server remembers how far a durable consumer has come, however long this program is away.
const durable = { durable_name: "billing", ack_policy: AckPolicy.Explicit };
await (await jetstreamManager(nc)).consumers.add("REFLOAT_ENDED", durable);
const consumer = await jetstream(nc).consumers.get("REFLOAT_ENDED", "billing");

// A service would call `consumer.consume()`, which never ends. This stops when it has caught up.
for (let message; (message = await consumer.next({ expires: 1000 })); ) {
  const headers = Object.fromEntries([...(message.headers ?? [])].map(([name, [value]]) => [name, value]));
  const { id, data } = HTTP.toEvent({ headers, body: message.string() }) as CloudEvent<RunEnded>;
  if (data) {
    const seconds = (Date.parse(data.finished_at) - Date.parse(data.resumed_at ?? data.started_at)) / 1000;
    // If this program dies before the ack, the message comes again. So record `id` with the bill.
    console.log(`${data.run_id} ${data.state} for ${data.labels.customer} in ${seconds} s (${id})`);
  }
  await message.ackAck();
}
await nc.close();
