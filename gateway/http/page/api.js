// Calls the gateway, and says in plain words why a call failed.

const TIMEOUT_MS = 4000; // A frozen worker delays /mesh by one second.

let apiKey = ""; // The key is kept only in memory.

export function useKey(key) {
  apiKey = key;
}

/** Its `status` is the HTTP status, or undefined if the gateway gave none. */
export class GatewayError extends Error {
  constructor(message, status) {
    super(message);
    this.status = status;
  }
}

/** An error that the page's own abort caused stays as it is. */
function explain(error, whenBroken) {
  if (error.name === "AbortError" || error instanceof GatewayError) return error;
  if (error.name === "TimeoutError") return new GatewayError("the gateway doesn't answer");
  return new GatewayError(whenBroken);
}

async function call(path, { key = apiKey, ...options }) {
  const headers = key ? { Authorization: `Bearer ${key}` } : {};
  const response = await fetch(path, { ...options, headers, cache: "no-store" }).catch((error) => {
    throw explain(error, "the gateway can't be reached");
  });
  if (response.ok) return response;
  const body = await response.json().catch(() => ({}));
  const reason = body.reason ?? body.error?.message;
  if (reason) throw new GatewayError(reason, response.status);
  throw new GatewayError(`something in front of the gateway answered ${response.status}`);
}

export async function get(path, key = apiKey) {
  const response = await call(path, { key, signal: AbortSignal.timeout(TIMEOUT_MS) });
  return response.json().catch((error) => {
    throw explain(error, "the gateway's reply broke off");
  });
}

/** Yields the events of a streamed reply. */
export async function* stream(path, body, signal) {
  const response = await call(path, { method: "POST", body: JSON.stringify(body), signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  const brokeOff = "the connection to the gateway broke off";
  let unread = "";
  for (;;) {
    const part = await reader.read().catch((error) => {
      throw explain(error, brokeOff);
    });
    if (part.done) throw new GatewayError(brokeOff);
    const lines = (unread + part.value).split("\n\n");
    unread = lines.pop();
    for (const data of lines.map((line) => line.slice("data: ".length))) {
      if (data === "[DONE]") return;
      const event = JSON.parse(data);
      if (event.error) throw new GatewayError(event.error.message, response.status);
      yield event;
    }
  }
}
