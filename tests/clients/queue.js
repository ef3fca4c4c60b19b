// A BullMQ queue, its worker and its events. It submits jobs and waits for each result.
import { Queue, QueueEvents, Worker } from "bullmq";
import { Redis } from "ioredis";

const report = (error) => console.log(`error: ${error.message}`);

// BullMQ opens more connections by duplicating the one that it is given.
class Watched extends Redis {
  constructor(options) {
    super(options);
    this.on("reconnecting", () => console.log("reconnected"));
  }

  duplicate(override) {
    return new Watched({ ...this.options, ...override });
  }
}

const { LOOPBACK: host, PROXY_PORT: port } = process.env;
const options = { host, port: Number(port), db: 3, maxRetriesPerRequest: null };
const connected = () => ({ connection: new Watched(options) });
const runs = new Map();
const run = async ({ data }) => runs.set(data, (runs.get(data) ?? 0) + 1).get(data);

const queue = new Queue("jobs", connected()).on("error", report);
const events = new QueueEvents("jobs", connected()).on("error", report);
new Worker("jobs", run, connected()).on("error", report);
await events.waitUntilReady();

for (let number = 1; number < 100_000; number++) {
  try {
    const job = await queue.add("run", number);
    const times = await job.waitUntilFinished(events, 10_000);
    console.log(times === 1 ? "ok" : `wrong: job ${number} ran ${times} times`);
  } catch (error) {
    report(error);
  }
  await new Promise((resolve) => globalThis.setTimeout(resolve, 5));
}
