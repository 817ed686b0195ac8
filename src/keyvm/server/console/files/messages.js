// The API's errors are written for programs. This puts them in the console's words.

// By reason or code: the next step on a page, and the field that is meant, if there is one.
const STEPS = {
  unauthenticated: { message: "You are signed out.", hint: "Sign in again." },
  volume_in_use: { hint: "Detach it in the Settings of each, and then delete it." },
  attach_needs_boot: { hint: "End them first, or choose the volume when you open a new workspace." },
  processes_not_savable: { hint: "End that process, and try again." },
  computer_use_disabled: { hint: "Start the desktop again." },
  above_ceiling: { hint: "Choose less. An admin can raise the project's ceiling under API keys." },
  input_required: { hint: "Fill it in. If it is a secret, add it under Secrets first." },
  secret_not_given: { hint: "Choose other secrets." },
  spend_cap_required: { message: "Overage needs a spend cap.", hint: "Give an amount.", field: "spend_cap_minor" },
  confirm_name_mismatch: { message: "That is not its name.", hint: "Type it as it stands above." },
};

// The limits in these are in the API's units, which `scale` turns into the field's.
const RULES = [
  [/^String should match pattern/, (_, { rule }) => rule || "It has characters that are not allowed here."],
  [/^Input should be greater than or equal to (\S+)/, (least, { scale }) => `It must be at least ${least / scale}.`],
  [/^Input should be less than or equal to (\S+)/, (most, { scale }) => `It may be at most ${most / scale}.`],
  [/^String should have at most (\d+)/, (most) => `It may have at most ${most} characters.`],
  [/^(?:Field required|String should have at least 1 char)/, () => "Fill this in."],
  [/^String should have at least (\d+)/, (least) => `It needs at least ${least} characters.`],
  [/^(?:Value error, |Input |String )?(.*?)\.?$/s, (text) => `${text[0].toUpperCase()}${text.slice(1)}.`],
];

export function issueText(message, { rule, scale = 1 } = {}) {
  const [pattern, say] = RULES.find(([pattern]) => pattern.test(message));
  return say(message.match(pattern)[1], { rule, scale });
}

export function inOwnWords({ code, message, details = {} }) {
  const step = STEPS[details.reason] ?? (details.reason ? null : STEPS[code]);
  const fromRequest = details.issues?.filter(({ path }) => /^\/(body|query|path)\b/.test(path)) ?? [];
  const issues = fromRequest.map(({ path, message }) => ({ names: path.split("/").slice(2), message }));
  if (issues.length) return { message: issues.map((one) => issueText(one.message)).join(" "), issues };
  return { message, hint: details.hint, field: details.field, issues, ...step };
}
