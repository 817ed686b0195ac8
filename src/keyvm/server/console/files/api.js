// Calling /v1. The session is kept in this origin's storage and never in a cookie: a cookie would also go to
// every other port of this host, where a workspace's server may be forwarded.
import { inOwnWords } from "./messages.js";

// The session whose pages this tab shows. Whatever holds a person's data drops it at the event `sessionchange`.
let current = localStorage.getItem("keyvm.session");

function followStorage() {
  const stored = localStorage.getItem("keyvm.session");
  if (stored === current) return false;
  current = stored;
  dispatchEvent(new Event("sessionchange"));
  return true;
}

export const session = {
  get token() {
    return current;
  },
  set token(value) {
    if (value) localStorage.setItem("keyvm.session", value);
    else localStorage.removeItem("keyvm.session");
    followStorage();
  },
};

// Another tab may sign in or out, also while the browser keeps this page for its Back button.
for (const name of ["storage", "pageshow"])
  addEventListener(name, () => followStorage() && dispatchEvent(new Event("popstate")));

export class Refusal extends Error {
  constructor(error) {
    const { message, ...advice } = inOwnWords(error);
    super(message);
    Object.assign(this, advice, { code: error.code, reason: error.details?.reason, details: error.details ?? {} });
  }
}

const unanswered = () =>
  new Refusal({
    code: "network_error",
    message: "The server does not answer.",
    details: { hint: "Check that it runs." },
  });

async function refusalOf(response) {
  const foreign = { error: { code: "protocol_error", message: `The server answered ${response.status}.` } };
  const refusal = new Refusal((await response.json().catch(() => foreign)).error);
  const isSignedOut = response.status === 401 && [undefined, "session_required"].includes(refusal.reason);
  if (isSignedOut) dispatchEvent(new Event("signedout"));
  return refusal;
}

const given = (query) =>
  new URLSearchParams(
    Object.entries(query ?? {})
      .flatMap(([name, values]) => [values].flat().map((value) => [name, value]))
      .filter(([, value]) => value != null && value !== ""),
  );

export class Api {
  constructor(projectId = null) {
    this.projectId = projectId;
  }

  get #headers() {
    return {
      ...(session.token && { Authorization: `Bearer ${session.token}` }),
      ...(this.projectId && { "X-Keyvm-Project": this.projectId }),
    };
  }

  // The server may hold its answer for `wait` seconds, until there is something to say.
  async request(method, path, { query, body, signal, wait = method === "GET" ? 0 : 2 } = {}) {
    const [headers, { token }] = [this.#headers, session];
    if (wait) headers.Prefer = `wait=${wait}`;
    if (body !== undefined) [headers["Content-Type"], body] = ["application/json", JSON.stringify(body)];
    const options = { method, headers, body, signal, cache: "no-store" };
    const response = await fetch(`/v1${path}?${given(query)}`, options).catch(() => Promise.reject(unanswered()));
    // An answer for the person who was signed in before must not appear on the next person's page.
    if (token !== session.token) return new Promise(() => {});
    if (response.ok) return response;
    throw await refusalOf(response);
  }

  // `fetch` does not tell how much it has sent.
  async upload(path, query, file, report) {
    const request = new XMLHttpRequest();
    request.open("PUT", `/v1${path}?${given(query)}`);
    for (const header of Object.entries(this.#headers)) request.setRequestHeader(...header);
    request.upload.onprogress = ({ loaded }) => report(loaded);
    await new Promise((resolve) => {
      request.onloadend = resolve;
      request.send(file);
    });
    if (!request.status) throw unanswered();
    if (request.status >= 400) throw await refusalOf(new Response(request.response, { status: request.status }));
  }

  async get(path, query) {
    return (await this.request("GET", path, { query })).json();
  }

  async send(method, path, body, query) {
    const response = await this.request(method, path, { body, query });
    return response.status === 204 ? null : response.json();
  }

  async all(path, query) {
    const items = [];
    let cursor = null;
    do {
      const page = await this.get(path, { ...query, limit: 200, cursor });
      items.push(...page.data);
      cursor = page.next_cursor;
    } while (cursor);
    return items;
  }

  // A lifecycle request, followed to its end.
  async operate(method, path, body) {
    let { operation } = await this.send(method, path, body);
    while (operation && !operation.completed_at) {
      await new Promise((resolve) => setTimeout(resolve, 500));
      ({ operation } = await this.get(`/operations/${operation.id}`));
    }
    if (operation?.error) throw new Refusal(operation.error);
    return operation;
  }

  // As plain bytes: a guest's page must never open in this origin.
  async download(name, path, query, report) {
    let done = 0;
    function transform(chunk, next) {
      report?.((done += chunk.length));
      next.enqueue(chunk);
    }
    const { body } = await this.request("GET", path, { query });
    const content = await new Response(body.pipeThrough(new TransformStream({ transform }))).blob();
    const link = document.createElement("a");
    Object.assign(link, {
      download: name,
      href: URL.createObjectURL(content.slice(0, content.size, "application/octet-stream")),
    });
    link.click();
    URL.revokeObjectURL(link.href);
  }

  socket(path, query, signal) {
    const url = `${location.origin.replace("http", "ws")}/v1${path}?${given(query)}`;
    const socket = new WebSocket(url, ["keyvm", session.token, this.projectId]);
    socket.binaryType = "arraybuffer";
    if (signal.aborted) socket.close();
    signal.addEventListener("abort", () => socket.close());
    return socket;
  }
}

// For the routes that are about people, not about a project.
export const account = new Api();
