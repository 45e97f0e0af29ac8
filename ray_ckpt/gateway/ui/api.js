// Calls the gateway. The API key is kept only in this module's memory.

let key = "";

export class ApiError extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

export function useKey(text) {
  key = text.trim();
}

export const hasKey = () => key !== "";

// `route` is relative, so the page also works below a prefix.
export async function call(route, options = {}) {
  if (!/^[ -~]*$/.test(key)) throw new ApiError(401, "A key has only ASCII characters.");
  // Without keys, this header tells the gateway that its own page is calling.
  const headers = { "X-Ray-Ckpt-Page": "1", "Content-Type": "application/json" };
  if (key) headers.Authorization = `Bearer ${key}`;
  const response = await fetch(route, { ...options, headers, cache: "no-store" });
  if (response.ok) return response;
  const body = await response.json().catch(() => ({}));
  const message = body.error?.message ?? body.message ?? `The answer has the status ${response.status}.`;
  throw new ApiError(response.status, message);
}

export async function getJson(route) {
  return (await call(route, { signal: AbortSignal.timeout(30000) })).json();
}
