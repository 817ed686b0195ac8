// Members, their seats, and invitations.
import { account } from "../api.js";
import { dollars, fill, h, when, words } from "../dom.js";
import { ask, checkbox, dangerous, field, show } from "../forms.js";
import { button, facts, faint, heading, section, snippet } from "../parts.js";
import { go } from "../routing.js";
import { listing } from "../tables.js";

const ROLES = {
  member: "Member: works in every project",
  admin: "Admin: also manages people, projects and keys",
  billing: "Billing: usage, seats and the spend cap alone",
  owner: "Owner: everything",
};

export async function members({ organization, organizationPath: path, me, manages }) {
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
      await change("PUT", "/seats/auto-assign", { enabled: Boolean(automatic) });
      if (quantity) await change("PUT", "/seats", { quantity: Number(quantity) });
    });
  }

  async function load(page) {
    seats = await account.get(`${path}/seats`);
    const about = {
      Assigned: `${seats.assigned} of ${seats.purchased}`,
      Price: `${dollars(seats.price_usd_per_seat * 100)} a seat each month`,
    };
    fill(
      summary,
      seats.plan_per_seat && [
        section("Seats", organization.role !== "member" && button("Change", editSeats)),
        facts(about),
      ],
    );
    return account.get(`${path}/members`, page);
  }

  function seatButton({ user_id, role }) {
    if (!seats.plan_per_seat || role === "billing") return null;
    const isSeated = seats.assignments.some((one) => one.user_id === user_id);
    if (organization.role === "member") return isSeated ? "Has a seat " : "No seat ";
    if (isSeated) return button("Take the seat back", () => change("DELETE", `/seats/assignments/${user_id}`));
    return button("Give a seat", () => change("POST", "/seats/assignments", { user_id }));
  }

  function actions(member) {
    const [isMe, own] = [member.user_id === me.user.id, `/members/${member.user_id}`];
    const mayChange = manages && (isOwner || member.role !== "owner");
    const setRole = ({ role }) =>
      isMe
        ? account.send("PATCH", path + own, { role }).then(() => go(location.pathname))
        : change("PATCH", own, { role });
    return [
      seatButton(member),
      mayChange &&
        button("Change role", () =>
          ask(
            `The role of ${member.email}`,
            field("Role", "role", { options: roles, value: member.role }),
            "Save",
            setRole,
          ),
        ),
      isMe &&
        dangerous("Leave", organization.name, "You will need an invitation to come back.", () =>
          account.send("DELETE", path + own).then(() => go("/console/")),
        ),
      !isMe &&
        mayChange &&
        dangerous(
          "Remove",
          member.email,
          "Their MCP connectors end. Other keys that they made stay until you revoke them.",
          () => change("DELETE", own),
        ),
    ];
  }

  const columns = {
    Email: (one) => one.email,
    Name: (one) => one.display_name ?? "–",
    Role: (one) => words(one.role),
    Joined: (one) => when(one.joined_at),
    Actions: actions,
  };
  const rows = await listing({ load, columns });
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
