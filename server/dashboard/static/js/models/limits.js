// The server closes the connection on a body that is too large, and a browser that is still sending
// then reports only that. So sizes are checked here first.

import { bytes } from "../kit/format.js";
import { state } from "../store.js";

function check(size, limit, flag) {
  if (size <= limit) return;
  const advice = `Whoever runs it can raise that with ${flag}.`;
  throw new Error(
    `That is ${bytes(size)}, and this server takes ${bytes(limit)} at most. ${advice}`,
  );
}

export const checkUpload = (size) => check(size, state.max_upload_bytes, "--max-upload-mib");
export const checkBody = (size) => check(size, state.max_body_bytes, "--max-body-mib");
