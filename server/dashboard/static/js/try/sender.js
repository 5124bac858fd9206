// Sends one request at a time, and one for a run of quick changes.

const SETTLE_MS = 300;

/** `send` reads the form when it is called, so it always sends the latest values. */
export function sender(send, signal) {
  let [timer, isSending, isWanted] = [null, false, false];

  async function now() {
    clearTimeout(timer);
    isWanted = true;
    if (isSending) return;
    isSending = true;
    try {
      while (isWanted && !signal.aborted) {
        isWanted = false;
        await send();
      }
    } finally {
      isSending = false;
    }
  }

  function soon() {
    clearTimeout(timer);
    timer = setTimeout(now, SETTLE_MS);
  }

  return { now, soon };
}
