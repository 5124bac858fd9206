// Numbers as text. Whatever is not known is a dash.

export const NONE = "–";
export const LANES = { latency: "Latency", throughput: "Throughput" };

const BACKENDS = { opencl: "OpenCL", onnxruntime: "ONNX Runtime", overlay: "FPGA overlay" };
const WHOLE = new Intl.NumberFormat("en", { maximumFractionDigits: 0 });
const SHORT = new Intl.NumberFormat("en", { maximumSignificantDigits: 3 });
const CLOCK = new Intl.DateTimeFormat(undefined, { timeStyle: "medium", hourCycle: "h23" });
const DATE = new Intl.DateTimeFormat(undefined, { dateStyle: "medium", timeStyle: "short" });

const known = (write) => (value) => (Number.isFinite(value) ? write(value) : NONE);

export const number = known((value) => {
  if (Math.abs(value) >= 100) return WHOLE.format(value);
  return SHORT.format(Math.abs(value) < 1 ? Number(value.toPrecision(2)) : value);
});

export const ms = known((value) =>
  value >= 999.5 ? `${number(value / 1000)} s` : `${number(value)} ms`,
);

export const percent = known((share) => {
  // Neither "all" nor "none" may be a rounding.
  if (share > 0.99 && share < 1) return `${Math.floor(share * 10_000) / 100}%`;
  if (share > 0 && share < 0.001) return "<0.1%";
  return `${number(Number((share * 100).toFixed(1)))}%`;
});

export const bytes = known((value) => {
  const power = Math.min(3, Math.floor(Math.log2(value || 1) / 10));
  return `${number(value / 1024 ** power)} ${["B", "KiB", "MiB", "GiB"][power]}`;
});

export const count = (value, noun, plural = `${noun}s`) =>
  `${number(value)} ${value === 1 ? noun : plural}`;
export const shape = (sizes) => sizes.map((n) => (n < 0 ? "any" : n)).join(" × ") || "scalar";
export const workerName = ({ mode, generates }) => (generates ? "Generation" : LANES[mode]);
export const backend = (name) => BACKENDS[name] ?? name;
export const clock = (epochMs) => CLOCK.format(epochMs);
export const date = (text) => DATE.format(new Date(text));
export const sentence = (text) => text.charAt(0).toUpperCase() + text.slice(1);
export const sum = (values) => values.reduce((total, value) => total + value, 0);
