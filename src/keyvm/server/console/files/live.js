// Keeping pages current.

const RETRY_MILLISECONDS = 5000;
// Events come in bursts, and one reload is enough for each.
const SETTLE_MILLISECONDS = 150;

// Resolves after the time, or earlier at an event of this name.
function pause(milliseconds, name) {
  const over = AbortSignal.timeout(milliseconds);
  return new Promise((resolve) => {
    over.onabort = resolve;
    if (name) addEventListener(name, resolve, { signal: over, once: true });
  });
}

// Works when the project's events say that something has changed, and otherwise at this interval, since people,
// keys and measurements have no events. That lasts until the page is left, and pauses while it is out of sight.
export async function every(milliseconds, signal, work) {
  for (let due = pause(milliseconds, "changed"); ;) {
    await due;
    if (signal.aborted) return;
    due = pause(milliseconds, "changed");
    if (!document.hidden) await work();
  }
}

// A browser has only six connections to a host, so a tab that is out of sight holds none.
export async function followEvents(api, signal) {
  let after = null;
  while (!signal.aborted) {
    if (document.hidden) await pause(RETRY_MILLISECONDS, "visibilitychange");
    else
      try {
        const page = await (await api.request("GET", "/events", { query: { after }, wait: 20, signal })).json();
        after = page.cursor;
        if (page.data.length) dispatchEvent(new Event("changed"));
        await pause(SETTLE_MILLISECONDS);
      } catch {
        // The lists on the page say what is wrong.
        after = null;
        await pause(RETRY_MILLISECONDS);
      }
  }
}

addEventListener("visibilitychange", () => dispatchEvent(new Event("changed")));
