// The tabs that show what the daemon knows of a workspace.
import { bytes, duration, h, when, words } from "../dom.js";
import { ask, dangerous, field, show } from "../forms.js";
import { networkFields, networkOf, NETWORKS, networkText } from "../grants.js";
import { badge, button, chips, empty, facts, faint, section, snippet, toast } from "../parts.js";
import { listing, table } from "../tables.js";

export const labelsOf = (view) => Object.entries(view.labels).map(([name, value]) => `${name}=${value}`);
const between = (start, end) => (start && end ? new Date(end) - new Date(start) : null);

function operationsTable(operations) {
  const took = (one) => between(one.started_at, one.completed_at);
  const longest = Math.max(1, ...operations.map(took));
  const outcome = ({ error, result, state_reason, failedStart }) =>
    (error ?? failedStart)?.message ??
    state_reason ??
    result?.notice ??
    (result?.memory_restored
      ? "Memory restored"
      : result?.start_path
        ? words(result.start_path)
        : result?.durable
          ? "On disk"
          : "–");
  const columns = {
    Operation: (one) => words(one.kind),
    State: (one) => badge(one.failedStart ? "start_failed" : one.state),
    When: (one) => when(one.created_at),
    Queued: (one) => (one.started_at ? duration(between(one.created_at, one.started_at)) : "–"),
    Took: (one) =>
      took(one) === null
        ? "–"
        : [duration(took(one)), h("span.timing", { style: `width: ${(5 * took(one)) / longest}rem` })],
    Result: (one) => h("span.wrap", {}, outcome(one)),
  };
  return table(columns, operations);
}

function meters([now]) {
  const meter = (name, used, limit, text) => [
    used == null ? `At most ${text(limit)}` : `${text(used)} of ${text(limit)}`,
    used != null && h("progress", { max: limit, value: used, "aria-label": name }),
  ];
  return facts({
    CPU: meter("CPU", now.cpu_millis, now.cpu_limit_millis, (millis) => Number((millis / 1000).toFixed(2))),
    Memory: meter("Memory", now.memory_used_bytes, now.memory_limit_bytes, bytes),
    Disk: meter("Disk", now.disk_used_bytes, now.disk_limit_bytes, bytes),
  });
}

// An open succeeds once the machine runs, even if a start command or a service then fails.
async function loadOperations(api, path, page) {
  const [found, { startup }] = await Promise.all([api.get(`${path}/operations`, page), api.get(path)]);
  for (const one of found.data)
    if (startup?.state === "failed" && startup.operation_id === one.id) one.failedStart = startup;
  return found;
}

export async function overview({ api, view, path, signal }) {
  const about = ([now]) =>
    facts({
      Template: now.image ?? `${now.template.slug}@${now.template.version}`,
      Runtime: now.runtime ?? "–",
      "When idle": now.idle?.policy ?? `Deleted after ${now.idle_timeout_seconds} s`,
      Created: when(now.created_at),
      Labels: chips(labelsOf(now)),
      Id: h("code", {}, now.id),
    });
  const live = (suffix, draw) =>
    listing({ load: async () => ({ data: [await api.get(path + suffix)] }), draw, live: signal });
  return [
    await live("", about),
    view.mode === "processful" && [section("In use now"), await live("/metrics", meters)],
    section("Operations"),
    await listing({
      load: (page) => loadOperations(api, path, page),
      draw: operationsTable,
      empty: () => faint("None yet."),
      live: signal,
    }),
  ];
}

export const agents = ({ api, path, signal }) =>
  listing({
    load: (page) => api.get(`${path}/agent-sessions`, page),
    columns: {
      Agent: (one) => one.agent_label,
      "First seen": (one) => when(one.created_at),
      Id: (one) => h("code", {}, one.id),
    },
    empty: () =>
      empty("members", "No agent has been here", "Each agent that gets a tool token is listed by its label."),
    live: signal,
  });

export async function showLink(api, path, port, title, page = "/") {
  const { url, expires_at } = await api.send("POST", `${path}/ports/${port}/links`, { path: page });
  show(
    title,
    faint("Whoever has this link gets in. It expires ", when(expires_at), "."),
    snippet(url),
    h("a", { href: url, target: "_blank", rel: "noopener noreferrer" }, "Open it in a new tab"),
  );
}

export async function ports({ api, path, signal }) {
  const rows = await listing({
    load: async () => ({ data: (await api.get(`${path}/ports`)).ports }),
    columns: {
      Port: (one) => one.port,
      // Its bare address opens nothing, so it is not shown.
      Reach: () => "Whoever has a link",
      Exposed: (one) => when(one.created_at),
      Actions: ({ port }) => [
        button("Get a link", () => showLink(api, path, port, `A link to port ${port}`)),
        dangerous("Close", `port ${port}`, "Its links and tokens stop working at once.", () =>
          api.send("DELETE", `${path}/ports/${port}`).then(rows.reload),
        ),
      ],
    },
    empty: () =>
      empty(
        "setup",
        "No port is exposed",
        "An exposed port has a private address, and a request to it wakes the workspace.",
      ),
    live: signal,
  });
  const number = () => field("Port", "port", { type: "number", min: 1, max: 65535, required: true, placeholder: 3000 });
  const expose = ({ port }) => api.send("PUT", `${path}/ports/${port}`).then(rows.reload);
  return [
    section(
      "Exposed ports",
      button("Expose a port", () => ask("Expose a port", number(), "Expose", expose)),
    ),
    rows,
  ];
}

export async function checkpoints({ api, path, signal }) {
  const rollBack = async (checkpoint) => {
    await api.operate("POST", `${path}/rollback`, { checkpoint });
    toast("Rolled back");
    await rows.reload();
  };
  const rows = await listing({
    load: () => api.get(`${path}/checkpoints`),
    columns: {
      Name: (one) => one.name,
      Taken: (one) => when(one.created_at),
      Expires: (one) => when(one.expires_at),
      Actions: ({ id, name }) => [
        button("Roll back", () =>
          ask(
            `Roll back to ${name}?`,
            faint("What it has now is kept as another checkpoint, for 7 days."),
            "Roll back",
            () => rollBack(id),
          ),
        ),
        dangerous("Delete", name, "The workspace stays as it is.", () =>
          api.send("DELETE", `${path}/checkpoints`, undefined, { checkpoint: id }).then(rows.reload),
        ),
      ],
    },
    empty: () =>
      empty(
        "templates",
        "No checkpoints",
        "A checkpoint keeps the files, memory and processes of one moment, to go back to.",
      ),
    live: signal,
  });
  const take = ({ label }) => api.operate("POST", `${path}/snapshot`, { label }).then(rows.reload);
  return [
    section(
      "Checkpoints",
      button("Take a checkpoint", () =>
        ask("Take a checkpoint", field("Name", "label", { required: true }), "Take it", take),
      ),
    ),
    rows,
  ];
}

export async function network({ api, path, signal }) {
  const policy = await listing({
    load: async () => ({ data: [await api.get(`${path}/egress`)] }),
    draw: ([{ mode, allow, ceiling }]) =>
      facts({
        "It may reach": NETWORKS[mode],
        "Allowed hosts": chips(allow),
        ...(ceiling && { "The project's ceiling": networkText(ceiling) }),
      }),
    live: signal,
  });
  async function edit() {
    ask("Network policy", networkFields("It may reach", await api.get(`${path}/egress`)), "Save", (values) =>
      api.send("PUT", `${path}/egress`, networkOf(values)).then(policy.reload),
    );
  }
  async function allow(host) {
    const { mode, allow } = await api.get(`${path}/egress`);
    await api.send("PUT", `${path}/egress`, { mode: mode === "none" ? "allowlist" : mode, allow: [...allow, host] });
    await Promise.all([policy.reload(), denials.reload()]);
  }
  const denials = await listing({
    async load() {
      const { denials, allow, mode } = await api.get(`${path}/egress`);
      return { data: denials.map((one) => ({ ...one, isAllowed: mode === "internet" || allow.includes(one.host) })) };
    },
    columns: {
      Host: (one) => one.host,
      Port: (one) => one.port ?? "Lookup",
      Why: (one) => words(one.reason),
      Times: (one) => one.count,
      Last: (one) => when(one.last_at),
      // No policy opens a private address.
      Actions: ({ host, reason, isAllowed }) =>
        reason === "not_allowed" &&
        (isAllowed
          ? "Its policy has it now"
          : button("Allow", () =>
              ask(`Allow ${host}?`, faint("The workspace may then reach it on every port."), "Allow", () =>
                allow(host),
              ),
            )),
    },
    empty: () =>
      empty(
        "secrets",
        "Nothing was denied",
        "Connections that the policy refuses are listed here, until the daemon restarts.",
      ),
    live: signal,
  });
  return [section("Policy", button("Change", edit)), policy, section("Denied connections"), denials];
}
