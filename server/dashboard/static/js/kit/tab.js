// What the tab keeps across reloads: the key, and what goes when the key does.

// Two servers can share an origin, under different path prefixes.
const PREFIX = `duolane ${location.pathname} `;

let isClosed = false;

export const recall = (name) => JSON.parse(sessionStorage.getItem(PREFIX + name));

export function remember(name, value) {
  if (!isClosed) sessionStorage.setItem(PREFIX + name, JSON.stringify(value));
}

export const forget = (name) => sessionStorage.removeItem(PREFIX + name);

/** Loads the page anew at its start, so that nothing stays but the values in `kept`. */
export function startOver(kept = {}) {
  if (isClosed) return;
  for (const name of Object.keys(sessionStorage)) {
    if (name.startsWith(PREFIX)) sessionStorage.removeItem(name);
  }
  for (const [name, value] of Object.entries(kept)) remember(name, value);
  isClosed = true; // the old page runs on until the new one comes
  document.body.hidden = true;
  document.title = "Duolane";
  history.replaceState(null, "", location.pathname);
  location.reload();
}
