// Shows forms in a dialog, keeps their previews up to date, and sends them with the write key.
"use strict";

function toast(message, isBad = false) {
  const box = byId("toast");
  box.textContent = message;
  box.className = isBad ? "shown bad" : "shown";
  clearTimeout(toast.timer);
  toast.timer = setTimeout(() => (box.className = ""), isBad ? 8000 : 3000);
}

// A form's values, with each time as a moment in the zone that the reader chose.
function valuesOf(form, submitter) {
  const values = new URLSearchParams(new FormData(form, submitter));
  for (const { name, value } of form.querySelectorAll("[type=datetime-local]")) {
    const date = new Date(settings.isLocal ? value : `${value}Z`);
    if (value && !isNaN(date)) values.set(name, date.toISOString());
  }
  return values;
}

const fetchPage = async address => parse(await (await fetch(address)).text());

async function openDialog(address) {
  const found = await fetchPage(address).catch(() => null);
  const sheet = found?.querySelector(".sheet");
  if (!sheet) return toast(found?.getElementById("problem")?.textContent ?? "The form could not be loaded.", true);
  byId("dialog").replaceChildren(sheet);
  byId("dialog").showModal();
  if (sheet.querySelector("#preview[data-at-once]")) preview(sheet);
}

async function preview(form) {
  const address = new URL(form.getAttribute("action"), location), turn = (form.turn = Symbol());
  for (const [name, value] of valuesOf(form)) if (name !== "conf") address.searchParams.set(name, value);
  const next = (await fetchPage(address)).getElementById("preview");
  if (next && turn === form.turn) morph(form.querySelector("#preview"), next);
}

async function send(form, submitter) {
  const request = { method: "POST", body: valuesOf(form, submitter), headers: { "X-Write-Key": settings.writeKey } };
  try {
    const response = await fetch(form.getAttribute("action"), request);
    return await response.json().catch(() => ({ detail: `The server refused this: ${response.statusText}.` }));
  } catch {
    return { detail: "The server did not answer. Look at whether this was done before you try again." };
  }
}

async function submit(form, submitter) {
  form.setAttribute("aria-busy", "true");
  const answer = await send(form, submitter), problem = form.querySelector("#problem");
  form.removeAttribute("aria-busy");
  if (answer.detail && problem) return Object.assign(problem, { textContent: answer.detail, hidden: false });
  if (answer.detail) return toast(answer.detail, true);
  if (answer.leave) return localStorage.removeItem(`key:${settings.home}`), location.assign(answer.leave);
  if (answer.ask) return openDialog(answer.ask);
  toast(answer.message);
  await leaveForm(form, answer.go);
  page.later(400); // What was asked for has often begun by then.
}

// A form that was opened as a page leads back to what it is about.
function leaveForm(form, address) {
  byId("dialog").close();
  if (form.matches("main > .sheet")) address ??= location.pathname.replace(/\/[^/]*$/, "");
  return address ? page.go(address) : page.refresh();
}

if (byId("page")) {
  onClick("a[data-dialog]", link => openDialog(link.href));
  onClick("[data-close]", button => leaveForm(button.form));
  byId("dialog").addEventListener("close", ({ target }) => target.open || target.replaceChildren());
  document.addEventListener("change", ({ target }) => target.form?.querySelector("#preview") && preview(target.form));
  document.addEventListener("submit", event => {
    event.preventDefault();
    if (event.target.matches("[data-live]")) searchWith(event.target);
    else if (!event.target.hasAttribute("aria-busy")) submit(event.target, event.submitter);
  });
}
