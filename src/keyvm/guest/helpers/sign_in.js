// One step of a sign-in, in a world that the page's scripts cannot reach. Nothing can run between its check of
// the origin and its use of the value. Without `value` it only looks.
({ origins, field, selector, isNew, value }) => {
  if (!origins.includes(origin)) return document.readyState == "complete" ? { elsewhere: origin } : {};

  const everywhere = (root, css) => [
    ...root.querySelectorAll(css),
    ...[...root.querySelectorAll("*")].flatMap((one) => (one.shadowRoot ? everywhere(one.shadowRoot, css) : [])),
  ];
  const isUsable = (one) =>
    !one.disabled && !one.readOnly && one.checkVisibility({ visibilityProperty: true, opacityProperty: true });
  const labelOf = (one) => [one.name, one.id, one.placeholder, one.ariaLabel, one.labels?.[0]?.innerText].join(" ");
  // A field named "action" hides the form's own properties.
  const attribute = (one, name) => Element.prototype.getAttribute.call(one, name);

  let found;
  try {
    const buttons = "button, a, [role=button], input[type=button], input[type=submit]";
    found = everywhere(document, selector ?? (field == "passkey" ? buttons : "input")).filter(isUsable);
  } catch {
    return { invalid: "is no CSS selector" };
  }
  // In any other field a password would show in a screenshot.
  const passwords = found.filter((one) => one.type == "password");
  const texts = found.filter((one) => ["text", "email", "tel", "number"].includes(one.type));
  const beforePassword = (one) => found[found.indexOf(one) + 1]?.type == "password";
  const digits = texts.filter((one) => one.maxLength == 1);
  const [candidates, ...signs] = {
    username: [
      texts,
      (one) => /username|email/.test(one.autocomplete),
      (one) => /user|login|account/i.test(labelOf(one)),
      (one) => one.type == "email" || /mail/i.test(labelOf(one)),
      beforePassword,
    ],
    password: [passwords, (one) => isNew || one.autocomplete != "new-password", () => true],
    totp: [
      [...texts, ...passwords],
      (one) => one.autocomplete == "one-time-code",
      (one) => /otp|2fa|mfa|code|token/i.test(labelOf(one)),
      (one) => digits.length >= 6 && one == digits[0],
    ],
    passkey: [found, (one) => /pass ?key|security key/i.test(`${one.innerText} ${one.value} ${one.ariaLabel}`)],
  }[field];
  const place = selector ? candidates[0] : signs.map((sign) => candidates.find(sign)).find(Boolean);
  if (!place) return selector && found.length ? { invalid: `matches no field that may hold a ${field}` } : {};

  const target = place.form && URL.parse(attribute(place.form, "action") ?? "", document.baseURI);
  if (target?.protocol.startsWith("http") && !origins.includes(target.origin)) return { elsewhere: target.origin };
  if (value == null) return { found: true };

  if (field == "passkey") {
    place.click();
    return { found: true };
  }
  let entries = [[place, value]];
  if (field == "password" && isNew)
    entries = passwords.filter((one) => one.form == place.form).map((one) => [one, value]);
  if (field == "totp" && place.maxLength == 1)
    entries = digits.slice(0, value.length).map((one, at) => [one, value[at]]);
  for (const [input, text] of entries) {
    input.focus();
    input.value = text;
    for (const name of ["input", "change"]) input.dispatchEvent(new Event(name, { bubbles: true, composed: true }));
  }
  return { found: true };
};
