// How a sharded model is spread over devices.

import { bytes, count, NONE, percent } from "../kit/format.js";
import { card, table } from "../kit/panels.js";

export function shardsCard({ groups, ranks, all_reduces, all_reduce_share }) {
  const total = ranks.reduce((sum, rank) => sum + rank.weights_mib, 0);
  const rows = ranks.map(({ device, weights_mib, memory_mib }, rank) => [
    String(rank),
    device,
    `${bytes(weights_mib * 2 ** 20)} (${percent(weights_mib / total)})`,
    bytes(memory_mib * 2 ** 20),
  ]);
  const share = all_reduce_share === null ? NONE : percent(all_reduce_share);
  const about = `${count(groups, "group")} · ${count(all_reduces, "all-reduce")} in a run, which take ${share} of its time`;
  return card("Shards", { about }, table(["Rank", "Device", "Weights", "Memory"], rows));
}
