// A workspace's commands and services, with their output.
import { duration, h, logView, when } from "../dom.js";
import { show } from "../forms.js";
import { every } from "../live.js";
import { badge, button, empty, faint } from "../parts.js";
import { listing } from "../tables.js";

function outcome({ state, exit_code, term_signal, timed_out }) {
  if (state !== "exited") return badge(state);
  const why = timed_out ? "Timed out" : term_signal ? `Signal ${term_signal}` : `Exit code ${exit_code}`;
  return exit_code === 0 ? badge("succeeded") : [badge("failed"), " ", why];
}

async function showOutput({ api, path, signal }, { command, session_id }) {
  const logs = { stdout: logView("Output"), stderr: logView("Errors") };
  const query = {};
  let isOver = false;
  async function read() {
    const reply = await api.get(`${path}/exec/${session_id}/read`, query);
    let size = 0;
    for (const [name, log] of Object.entries(logs)) {
      const added = log.add(reply[name].data);
      [query[`${name}_offset`], size] = [reply[name].offset + added, size + added];
    }
    // From here on, watching must not keep it awake.
    [query.if_awake, isOver] = [true, reply.session.state !== "running" && !size];
  }
  await read();
  const dialog = show("Output", h("code.wide", {}, command), logs.stdout, faint("Standard error"), logs.stderr);
  const closed = new AbortController();
  dialog.addEventListener("close", () => closed.abort());
  // A parked workspace writes nothing, so there is nothing to report if it cannot be asked.
  every(1000, AbortSignal.any([signal, closed.signal]), () => isOver || read().catch(() => null));
}

export const commands = (context) =>
  listing({
    load: () => context.api.get(`${context.path}/exec`),
    columns: {
      Command: (one) => h("code.clamp", {}, one.command),
      Kind: (one) => (one.kind === "service" ? "Service" : "Command"),
      State: outcome,
      Begun: (one) => when(one.started_at),
      Took: (one) =>
        one.ended_at && one.started_at ? duration(new Date(one.ended_at) - new Date(one.started_at)) : "–",
      Actions: (one) => button("Output", () => showOutput(context, one)),
    },
    empty: () => empty("workspaces", "No commands yet", "Its services and its latest 200 commands are listed here."),
    live: context.signal,
  });
