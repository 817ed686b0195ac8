// Members, their seats, and invitations.
import { account } from "../api.js";
import { dollars, h, when, words } from "../dom.js";
import { ask, checkbox, field, show, ticked } from "../forms.js";
import { button, facts, faint, heading, section, snippet } from "../parts.js";
import { go } from "../routing.js";
import { listing, redraw } from "../tables.js";

const ROLES = {
  member: "Member: works in every project",
  admin: "Admin: also manages people, projects and keys",
  billing: "Billing: usage, seats and the spend cap alone",
  owner: "Owner: everything",
};

export async function members({ organization, organizationPath: path, projects, me, manages, signal }) {
  const isOwner = organization.role === "owner";
  const roles = Object.fromEntries(Object.entries(ROLES).filter(([role]) => isOwner || role !== "owner"));
  const summary = h(".stack");
  let seats;

  async function change(method, suffix, body) {
    await account.send(method, path + suffix, body);
    await rows.restart();
  }

  function editSeats() {
    const fields = [
      organization.role !== "admin" &&
        field("Seats", "quantity", { type: "number", min: seats.min_seats, value: seats.purchased, required: true }),
      checkbox("Give free seats to members who have none", "automatic", seats.auto_assign),
    ];
    ask("Seats", fields, "Save", async ({ quantity, automatic }) => {
      // Only the number can be refused, so it goes first.
      if (quantity) await change("PUT", "/seats", { quantity: Number(quantity) });
      await change("PUT", "/seats/auto-assign", { enabled: Boolean(automatic) });
    });
  }

  async function load(page) {
    seats = await account.get(`${path}/seats`);
    const about = {
      Assigned: `${seats.assigned} of ${seats.purchased}`,
      Price: `${dollars(seats.price_usd_per_seat * 100)} a seat each month`,
    };
    redraw(
      summary,
      seats.plan_per_seat && [
        section("Seats", organization.role !== "member" && button("Change", editSeats)),
        facts(about),
      ],
    );
    return { ...(await account.get(`${path}/members`, page)), seats };
  }

  function takeSeat({ user_id, email }) {
    const about =
      "Their connectors end for good, and they cannot work or approve requests until they have a seat again.";
    const take = () => change("DELETE", `/seats/assignments/${user_id}`);
    ask(`Take the seat of ${email} back?`, faint(about), "Take it back", take, "danger");
  }

  function seatButton({ user_id, email, role }) {
    if (!seats.plan_per_seat || role === "billing") return null;
    const isSeated = seats.assignments.some((one) => one.user_id === user_id);
    if (organization.role === "member") return isSeated ? "Has a seat " : "No seat ";
    if (isSeated) return button("Take the seat back", () => takeSeat({ user_id, email }));
    return button("Give a seat", () => change("POST", "/seats/assignments", { user_id }));
  }

  // This lists what ends with the member's place in the projects. An admin may keep some of it.
  async function credentials(member) {
    const held = await account.get(`${path}/members/${member.user_id}/credentials`);
    const projectOf = (key) => projects.find(({ id }) => id === key.project_id)?.name;
    const items = [
      ...held.api_keys.map((key) => [
        key,
        `${key.is_connector ? "Connector" : "Key"} “${key.name}” of ${projectOf(key)}`,
      ]),
      ...held.logins.map((login) => [login, `Login ${login.username} at ${login.site}`]),
    ];
    const mayKeep = ([one]) => member.user_id !== me.user.id && !one.is_connector;
    const offered = items.filter(mayKeep).map(([one, label]) => checkbox(label, `keep:${one.id}`, false));
    const ending = items.filter((item) => !mayKeep(item)).map(([, label]) => label);
    return h(
      ".stack",
      {},
      ending.length > 0 && faint(`These end at once and for good: ${ending.join("; ")}.`),
      offered.length > 0 && [
        h("fieldset.column", {}, h("legend", {}, "These end at once, unless you tick one to take it over"), offered),
        faint("Whoever has a copy of a key that you take over can still use it."),
      ],
    );
  }

  const takenOver = (values) => ticked(values, "keep");

  async function editRole(member) {
    const ending = await credentials(member);
    const choice = field("Role", "role", { options: roles, value: member.role });
    ending.hidden = true;
    choice.addEventListener("change", ({ target }) => (ending.hidden = target.value !== "billing"));
    ask(`The role of ${member.email}`, [choice, ending], "Save", async (values) => {
      const body = { role: values.role, take_over: values.role === "billing" ? takenOver(values) : [] };
      await account.send("PATCH", `${path}/members/${member.user_id}`, body);
      return member.user_id === me.user.id ? go(location.pathname) : rows.restart();
    });
  }

  async function remove(member) {
    const isMe = member.user_id === me.user.id;
    const label = isMe ? "Leave" : "Remove";
    const about = faint(`${isMe ? "You" : "They"} will need an invitation to come back.`);
    async function submit(values) {
      await account.send("DELETE", `${path}/members/${member.user_id}`, undefined, { take_over: takenOver(values) });
      return isMe ? go("/console/") : rows.restart();
    }
    const title = `${label} ${isMe ? organization.name : member.email}?`;
    ask(title, [about, await credentials(member)], label, submit, "danger");
  }

  function actions(member) {
    const isMe = member.user_id === me.user.id;
    const mayChange = manages && (isOwner || member.role !== "owner");
    return [
      seatButton(member),
      mayChange && button("Change role", () => editRole(member)),
      (isMe || mayChange) && button(isMe ? "Leave" : "Remove", () => remove(member), "danger"),
    ];
  }

  const columns = {
    Email: (one) => one.email,
    Name: (one) => one.display_name ?? "–",
    Role: (one) => words(one.role),
    Joined: (one) => when(one.joined_at),
    Actions: actions,
  };
  const rows = await listing({ load, columns, live: signal });
  const invitations =
    manages &&
    (await listing({
      load: (page) => account.get(`${path}/invitations`, page),
      columns: {
        Email: (one) => one.email,
        Role: (one) => words(one.role),
        Expires: (one) => when(one.expires_at),
        Actions: (one) =>
          button(
            "Revoke",
            () => account.send("DELETE", `${path}/invitations/${one.id}`).then(invitations.reload),
            "danger",
          ),
      },
      empty: () => faint("None is waiting for an answer."),
      live: signal,
    }));

  async function invite({ email, role }) {
    const { url } = await account.send("POST", `${path}/invitations`, { email, role });
    await invitations.reload();
    setTimeout(() =>
      show(
        "Pass this link on",
        faint(`keyvm sends no mail. The link works once, for ${email}, within 7 days.`),
        snippet(url),
      ),
    );
  }
  const fields = () => [
    field("Email", "email", { type: "email", required: true }),
    field("Role", "role", { options: roles }),
  ];
  const inviting =
    manages && button("Invite someone", () => ask("Invite someone", fields(), "Create the link", invite), "primary");
  return [
    heading("Members", `The people of ${organization.name}.`, inviting),
    rows,
    manages && [section("Invitations"), invitations],
    summary,
  ];
}
