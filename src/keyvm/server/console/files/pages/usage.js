// A month's usage: against the plan, by day, and by whom.
import { account } from "../api.js";
import { bytes, dollars, fill, h, number, when, words } from "../dom.js";
import { ask, checkbox, field } from "../forms.js";
import { badge, button, empty, facts, faint, heading, notice, section, select } from "../parts.js";
import { go } from "../routing.js";
import { listing, table } from "../tables.js";

const METERS = {
  cpu_hours: ["CPU", "hours"],
  memory_gib_hours: ["Memory held", "GiB-hours"],
  storage_gib_hours: ["Storage", "GiB-hours"],
  egress_gib: ["Egress", "GiB"],
};
const WHY_STOPPED = {
  allowance_used: "An allowance is used up.",
  overage_paused: "An allowance is used up, and a payment is past due.",
  spend_cap_reached: "The spend cap is reached.",
};

export function obstacle({ card_required, trial_ends_at, exhausted_reason }) {
  if (card_required) return "The organization needs a card on file.";
  return trial_ends_at && new Date(trial_ends_at) < Date.now() ? "The trial has ended." : WHY_STOPPED[exhausted_reason];
}

function chart(summary, days, meter) {
  const [name, unit] = METERS[meter];
  const most = Math.max(0, ...days.map((day) => day[meter]));
  const length = new Date(new Date(summary.period_end) - 1).getUTCDate();
  const bars = Array.from({ length }, (_, at) => {
    const day = `${summary.period_start.slice(0, 8)}${String(at + 1).padStart(2, "0")}`;
    const amount = days.find((one) => one.name === day)?.[meter] ?? 0;
    return h(
      "",
      { title: `${day}: ${number(amount)} ${unit}` },
      h("i", { style: `height: ${most && (100 * amount) / most}%` }),
      (at === 0 || at % 5 === 4) && h("span", {}, at + 1),
    );
  });
  const peak = `Busiest day: ${number(most)} ${unit}`;
  return [
    section(`${name} by day`, faint(peak)),
    h(".chart", { role: "img", "aria-label": `${name} by day. ${peak}` }, bars),
  ];
}

function meters(summary, days) {
  const [tiles, picture] = [h(".tiles"), h(".card.stack")];
  function choose(chosen) {
    for (const tile of tiles.children) tile.ariaPressed = tile.value === chosen;
    fill(picture, chart(summary, days, chosen));
  }
  function tile([meter, [name, unit]]) {
    const allowance = summary.allowances.find((one) => one.meter === meter);
    const tone = { near: "warn", overage: "warn", reached: "bad" }[allowance?.cap_state] ?? "";
    return h(
      `button.tile.${tone}`,
      { value: meter, onclick: () => choose(meter) },
      h("span.faint", {}, name),
      h("strong", {}, number(summary.meters[meter])),
      h("span.faint", {}, allowance ? `of ${number(allowance.included)} ${unit}` : unit),
      allowance &&
        h("progress", { max: allowance.included || 1, value: allowance.used, "aria-label": `${name} allowance` }),
    );
  }
  fill(tiles, Object.entries(METERS).map(tile));
  choose("cpu_hours");
  return [tiles, picture];
}

async function breakdown(path, days, signal) {
  const query = { group_by: "workspace", label: null, ...days };
  const Name = (row) => row.name ?? "Without this label";
  const columns = {};
  for (const [meter, [name, unit]] of Object.entries(METERS)) columns[`${name}, ${unit}`] = (row) => number(row[meter]);
  let report;
  const rows = await listing({
    async load({ limit, cursor }) {
      if (!cursor) report = (await account.get(path, query)).data.sort((a, b) => b.cpu_hours - a.cpu_hours);
      return {
        data: report.slice(cursor ?? 0, cursor + limit),
        next_cursor: report.length > cursor + limit ? cursor + limit : null,
      };
    },
    draw: (found) =>
      table(
        { Name, ...(query.group_by === "workspace" && { Project: (row) => row.project ?? "–" }), ...columns },
        found,
      ),
    live: signal,
    empty: () =>
      empty(
        "usage",
        "Nothing was used in this month",
        "Label your workspaces, and this page can show what each of your customers used.",
      ),
  });
  const label = h("input", {
    value: "customer",
    "aria-label": "The label's name",
    hidden: true,
    onchange: () => regroup("label"),
  });
  function regroup(group_by) {
    label.hidden = group_by !== "label";
    Object.assign(query, { group_by, label: label.hidden ? null : label.value || "customer" });
    rows.restart();
  }
  const grouping = select(
    "Group by",
    { workspace: "By workspace", project: "By project", label: "By label", day: "By day" },
    "workspace",
    regroup,
  );
  return [
    section(
      "Breakdown",
      grouping,
      label,
      button("Export CSV", () => account.download("usage.csv", path, { ...query, format: "csv" })),
    ),
    rows,
  ];
}

function plan(summary, { organization, organizationPath }) {
  const cap = summary.spend_cap;
  const hasOverage = cap.overage_state !== "unavailable";
  async function save({ enabled, limit }) {
    const body = { overage_enabled: Boolean(enabled), spend_cap_minor: limit ? Math.round(limit * 100) : null };
    await account.send("PUT", `${organizationPath}/spend-policy`, body);
    go(location.pathname, { replace: true });
  }
  const fields = () => [
    checkbox("Go on past the allowances, and pay for it", "enabled", cap.overage_state !== "off"),
    field("Spend cap for a month, in US dollars", "limit", {
      fills: "spend_cap_minor",
      scale: 100,
      type: "number",
      min: 0,
      step: 0.01,
      value: cap.spend_cap_minor && cap.spend_cap_minor / 100,
    }),
  ];
  const pays = hasOverage && ["owner", "billing"].includes(organization.role);
  return [
    section("Plan", pays && button("Set overage", () => ask("Overage", fields(), "Save", save))),
    facts({
      Plan: words(summary.plan_key),
      "Workspaces at once": summary.concurrent_workspaces ?? "Any number",
      "Stored now": bytes(summary.stored_bytes),
      ...(summary.trial_ends_at && { "Trial ends": when(summary.trial_ends_at) }),
      ...(hasOverage && {
        Overage: badge(cap.overage_state),
        Charged: `${dollars(cap.charges_minor)} of ${dollars(cap.spend_cap_minor ?? 0)}`,
      }),
      ...(cap.projected_cap_date && { "At this pace, the cap is reached": cap.projected_cap_date }),
    }),
  ];
}

// The last twelve months, newest first, each as its first day.
function months({ period_start }) {
  const start = new Date(period_start);
  const firsts = Array.from(
    { length: 12 },
    (_, back) => new Date(Date.UTC(start.getUTCFullYear(), start.getUTCMonth() - back)),
  );
  const name = (day) => day.toLocaleDateString("en", { month: "long", year: "numeric", timeZone: "UTC" });
  return Object.fromEntries(firsts.map((day) => [day.toISOString().slice(0, 10), name(day)]));
}

export async function usage(context) {
  const path = `${context.organizationPath}/usage`;
  const summary = await account.get(`${path}/summary`);
  const choices = months(summary);
  const [current] = Object.keys(choices);
  const from = Object.hasOwn(choices, context.rest[0]) ? context.rest[0] : current;
  const end = new Date(Date.UTC(from.slice(0, 4), from.slice(5, 7)));
  const range = from === current ? {} : { from, to: new Date(end - 1).toISOString().slice(0, 10) };
  const [days, details] = await Promise.all([account.get(path, range), breakdown(path, range, context.signal)]);
  // The plan may have been another then, so an earlier month is shown without allowances.
  const earlier = { period_start: from, period_end: end, meters: days.total, allowances: [] };
  const month = select("Month", choices, from, (chosen) => go(`${context.base}/usage/${chosen}`));
  const addCard =
    summary.card_required &&
    summary.add_card_url &&
    h("a", { href: summary.add_card_url, rel: "noreferrer" }, "Add a card");
  return [
    heading("Usage", `${context.organization.name} in ${choices[from]}, by days in UTC.`, month),
    obstacle(summary) &&
      notice("bad", h("strong", {}, obstacle(summary)), " Workspaces cannot run, and their files are kept. ", addCard),
    meters(from === current ? summary : earlier, days.data),
    details,
    plan(summary, context),
  ];
}
