// An inference request as a value, which can be sent, or written as curl or Python.
//
// A call has a `path`, a `query`, and one body: `json`, a `text`, or `files` with a `name` each.

import { address, modelPath, request } from "../kit/api.js";
import { state } from "../store.js";

export const predictCall = (model, body) => ({
  path: `${modelPath(model.name, model.version)}/predict`,
  ...body,
});

export const rerankCall = (model, query, documents) => ({
  path: "v1/rerank",
  json: { model: `${model.name}:${model.version}`, query, documents },
});

/** `prompt` is a text to go on with, or a chat's messages. */
export function generationCall(model, prompt, terms) {
  const json = { model: `${model.name}:${model.version}`, ...terms };
  return Array.isArray(prompt)
    ? { path: "v1/chat/completions", json: { ...json, messages: prompt } }
    : { path: "v1/completions", json: { ...json, prompt } };
}

export function sendCall(call) {
  const undone = "The request did not run.";
  return request("POST", call.path, { query: call.query, body: bodyOf(call), undone });
}

function bodyOf({ json, text, files }) {
  if (!files) return text ?? JSON.stringify(json);
  if (files.length === 1) return files[0].bytes;
  const form = new FormData();
  for (const { name, bytes } of files) form.append("image", new Blob([bytes]), name);
  return form;
}

const urlOf = (call) => new URL(address(call.path, call.query), location.href).href;

// Whatever the user typed or named must stay text in their shell too.
const quote = (text) =>
  /^[\w@%=:,./-]+$/.test(text) ? text : `'${text.replaceAll("'", "'\\''")}'`;

export function curlLine(call) {
  const key = state.access.keys ? ['-H "Authorization: Bearer $DUOLANE_API_KEY"'] : [];
  return ["curl", ...key, ...curlBody(call), quote(urlOf(call))].join(" ");
}

function curlBody({ json, text = JSON.stringify(json), files }) {
  // After -d, a text that begins with @ would name a file to send.
  if (!files) return [text.startsWith("@") ? "--data-raw" : "-d", quote(text)];
  const paths = files.map(({ name }) => (name === "-" ? "./-" : name)); // or it is standard input
  if (paths.length === 1) return ["--data-binary", quote(`@${paths[0]}`)];
  // In a form, curl reads commas and semicolons as its own unless the name is in double quotes.
  const inForm = (path) => (/^[\w.-]+$/.test(path) ? path : `"${path.replace(/["\\]/g, "\\$&")}"`);
  return paths.flatMap((path) => ["-F", quote(`image=@${inForm(path)}`)]);
}

// JSON's strings, and its lists and objects of them, are Python's too.
const literal = JSON.stringify;

export function pythonLines(call) {
  const key = `headers={"Authorization": "Bearer " + os.environ["DUOLANE_API_KEY"]}`;
  const parts = [literal(urlOf(call)), pythonBody(call), state.access.keys && key, "timeout=60"];
  return [
    ...(state.access.keys ? ["import os"] : []),
    "import httpx",
    "",
    "answer = httpx.post(",
    ...parts.filter(Boolean).map((part) => `    ${part},`),
    ")",
    "print(answer.json())",
  ].join("\n");
}

function pythonBody({ json, text, files }) {
  if (!files) return json ? `json=${literal(json)}` : `content=${literal(text)}`;
  const opened = files.map(({ name }) => `open(${literal(name)}, "rb")`);
  if (opened.length === 1) return `content=${opened[0]}.read()`;
  return `files=[${opened.map((file) => `("image", ${file})`).join(", ")}]`;
}
