// Which versions take a model's traffic, in words. The shares are the server's own.

import { percent } from "../kit/format.js";

export const DEFAULT = "default";

/** `shares` are by version. */
export const inWords = (shares) =>
  Object.entries(shares)
    .map(([version, share]) => `${percent(share)} to version ${version}`)
    .join(", ");

const sharesNow = ({ versions }) =>
  Object.fromEntries(versions.filter((v) => v.traffic > 0).map((v) => [v.version, v.traffic]));

export function trafficNow(rollout) {
  const shares = inWords(sharesNow(rollout));
  return shares ? `Traffic now goes ${shares}.` : "No version takes traffic now.";
}

/** Where requests that name no version go without the alias `default`, and without `leaving`. */
export function trafficAfter({ next_in_line: line }, leaving) {
  const next = line.find((version) => version !== leaving);
  if (next === undefined) return "Requests that name no version will then fail.";
  return `Version ${next} will then take all the traffic.`;
}
