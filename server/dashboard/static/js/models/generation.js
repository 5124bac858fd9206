// What generating costs a language model, as the server measured it.

import { h } from "../kit/dom.js";
import { backend, bytes, count, ms, number } from "../kit/format.js";
import { figure, notice } from "../kit/panels.js";

export function generationHeadline(generation) {
  const steps = Object.entries(generation.ms_by_streams);
  const rate = ([streams, time]) => (1000 * streams) / time;
  const best = steps.sort((a, b) => rate(b) - rate(a))[0];
  const weights = `${generation.weights.toUpperCase()} weights`;
  return [
    h(
      "section.card.figures",
      { "aria-label": "Summary" },
      figure(
        "One token, alone",
        ms(generation.ms_by_streams[1]),
        `on ${backend(generation.backend)}, with ${weights}`,
      ),
      figure("Tokens a second", number(rate(best)), `over ${count(Number(best[0]), "generation")}`),
      figure(
        "Prompt tokens a second",
        number(1000 / generation.ms_per_prompt_token),
        `at best. The context is ${number(generation.context)}`,
      ),
      figure(
        "KV cache",
        count(generation.cache_tokens, "token"),
        `${bytes(generation.cache_mib * 2 ** 20)}, ${number(generation.held_cache_tokens)} tokens held`,
      ),
    ),
    generation.reason && notice("advice", `It generates on ONNX Runtime. ${generation.reason}`),
  ];
}
