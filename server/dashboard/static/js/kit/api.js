// Requests to the server. Paths are relative, so the page also works behind a path prefix.

const KEY = "duolane.key";
const UNREACHABLE = "The server cannot be reached.";

export class ApiError extends Error {
  constructor(status, facts) {
    super(facts.error);
    this.status = status;
    this.facts = facts;
  }
}

/** What the key allows, as `GET /access` last told it. */
export const access = {
  keys: false,
  scope: null,
  read_only: false,
  get isAdmin() {
    return this.scope === "admin";
  },
  get mayChange() {
    return this.isAdmin && !this.read_only;
  },
};

/** The key lasts as long as the tab. */
export function setKey(key) {
  if (key) sessionStorage.setItem(KEY, key);
  else sessionStorage.removeItem(KEY);
}

export async function checkAccess() {
  return Object.assign(access, await request("GET", "access"));
}

export function modelPath(name, version) {
  const path = `models/${encodeURIComponent(name)}`;
  return version == null ? path : `${path}/versions/${encodeURIComponent(version)}`;
}

/** For the routes that exist only for this page. */
export const ownPath = (model, rest) =>
  `dashboard/api/${modelPath(model.name, model.version)}/${rest}`;

export async function request(method, path, { query, body, signal, as = "json" } = {}) {
  let response;
  try {
    response = await fetch(address(path, query), { method, body, signal, headers: headers() });
  } catch (error) {
    throw error.name === "AbortError" ? error : new ApiError(0, { error: UNREACHABLE });
  }
  if (!response.ok) throw failure(response.status, await response.text());
  return response[as]();
}

export const get = (path, options) => request("GET", path, options);

/** Posts a form, and tells `onProgress` what share of it has left, which `fetch` cannot. */
export function send(path, query, form, onProgress) {
  return new Promise((resolve, reject) => {
    const xhr = new XMLHttpRequest();
    xhr.open("POST", address(path, query));
    for (const header of Object.entries(headers())) xhr.setRequestHeader(...header);
    xhr.upload.onprogress = (event) => onProgress(event.loaded / event.total);
    xhr.onerror = () => reject(new ApiError(0, { error: UNREACHABLE }));
    xhr.onload = () => {
      if (xhr.status >= 300) reject(failure(xhr.status, xhr.responseText));
      else resolve({ status: xhr.status, answer: JSON.parse(xhr.responseText) });
    };
    xhr.send(form);
  });
}

export const sleep = (ms) => new Promise((resolve) => setTimeout(resolve, ms));

export function address(path, query = {}) {
  const given = Object.entries(query).filter(([, value]) => value != null && value !== "");
  return given.length ? `${path}?${new URLSearchParams(given)}` : path;
}

function headers() {
  const key = sessionStorage.getItem(KEY);
  return key ? { authorization: `Bearer ${key}` } : {};
}

function failure(status, text) {
  if (status === 401) dispatchEvent(new Event("keyrefused"));
  let facts;
  try {
    facts = JSON.parse(text);
  } catch {
    // A proxy's own error page.
  }
  if (!facts?.error) return new ApiError(status, { error: `The answer was HTTP ${status}.` });
  // The rerank route words its errors for Cohere's and OpenAI's clients.
  return new ApiError(status, { ...facts, error: facts.message ?? facts.error });
}
