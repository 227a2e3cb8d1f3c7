import { readFileSync } from "node:fs";
import { homedir } from "node:os";
import { connect, type NatsConnection } from "@nats-io/transport-node";

/** Connects to REFLOAT_NATS_URL, or else to the server of a running `refloat up`. */
export function connectToRefloat(): Promise<NatsConnection> {
  const { REFLOAT_NATS_URL, REFLOAT_NATS_TOKEN, REFLOAT_HOME, XDG_DATA_HOME } = process.env;
  if (REFLOAT_NATS_URL) {
    // Unlike Python's client, this one does not read credentials from a URL.
    const url = new URL(REFLOAT_NATS_URL);
    const [user, pass] = [url.username, url.password].map(decodeURIComponent);
    const credentials = pass ? { user, pass } : { token: user || REFLOAT_NATS_TOKEN };
    return connect({ servers: url.host, ...credentials });
  }
  const home = REFLOAT_HOME ?? `${XDG_DATA_HOME ?? `${homedir()}/.local/share`}/refloat`;
  const { port, token } = JSON.parse(readFileSync(`${home}/server/endpoint.json`, "utf8"));
  return connect({ servers: `127.0.0.1:${port}`, token });
}
