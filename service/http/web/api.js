// Call the service. Addresses are relative, so the page also works under a path prefix.

const READ_TIMEOUT_MS = 15_000;

/** The service refused the request, or a file could not be sent. Nothing was changed. */
export class Refusal extends Error {
  constructor(message, status) {
    super(message);
    this.status = status;
  }
}

/** No answer came from the service, so it may or may not have done what was asked. */
export class NoAnswer extends Error {}

/** `files` maps the names of the upload's parts to files. */
export async function call(method, path, { query = {}, files = {}, token, onProgress } = {}) {
  const parts = Object.entries(files);
  const body = parts.length ? new FormData() : null;
  for (const [name, file] of parts) body.append(name, file);
  const address = Object.keys(query).length ? `${path}?${new URLSearchParams(query)}` : path;
  const { status, response } = await send(method, address, body, token, onProgress);
  if (response && status < 300) return response;
  // The service's own words for this are about the Authorization header, which a user of the page never sees.
  if (status === 401) throw new Refusal("That is not the admin token.", status);
  if (typeof response?.error === "string") throw new Refusal(response.error, status);
  if (status >= 400 && status < 500) throw new Refusal(`A proxy refused the request with status ${status}.`, status);
  for (const [, file] of parts) await checkReadable(file);
  throw new NoAnswer(
    status ? `A proxy answered for the service, with status ${status}.` : "The service cannot be reached.",
  );
}

/** This uses XMLHttpRequest because fetch reports no upload progress. A status of 0 means that no answer came. */
function send(method, address, body, token, onProgress) {
  return new Promise((resolve) => {
    const request = new XMLHttpRequest();
    request.open(method, address);
    request.responseType = "json";
    if (method === "GET") request.timeout = READ_TIMEOUT_MS;
    // A header holds bytes, and the service compares them with the token's UTF-8.
    if (token)
      request.setRequestHeader("Authorization", `Bearer ${String.fromCharCode(...new TextEncoder().encode(token))}`);
    if (onProgress) request.upload.onprogress = (event) => onProgress(event.loaded / event.total);
    request.onloadend = () => resolve(request);
    request.send(body);
  });
}

/** A browser will not read a file that has changed since it was chosen, and reports that as a network failure. */
async function checkReadable(file) {
  try {
    await file.slice(0, 1).arrayBuffer();
  } catch {
    throw new Refusal(`“${file.name}” has changed or moved since you chose it, or is a folder. Choose it again.`);
  }
}
