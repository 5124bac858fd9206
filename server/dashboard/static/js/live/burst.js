import { ownPath, request } from "../kit/api.js";
import { count, sum } from "../kit/format.js";

export const BURST_ABOUT =
  "Eight seconds of tight and relaxed requests, sized to the model, and one that is impossible.";

/** Resolves when it is over, with a sentence on how it went. */
export async function sendBurst(model) {
  const result = await request("POST", ownPath(model, "burst"), { undone: "No burst was sent." });
  const { sent, on_time: onTime, late, errors } = result;
  const parts = [
    `${onTime.latency ?? 0} on time in the latency lane`,
    `${onTime.throughput ?? 0} in the throughput lane`,
    `${late} late`,
    `${sum(Object.values(errors))} refused or failed, counting the impossible one`,
  ];
  return `Sent ${count(sent, "request")}: ${parts.join(", ")}.`;
}
