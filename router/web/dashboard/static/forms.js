// Sends each form with `data-post` to that route, and says beside it what came of that. A form that fails stays filled.
//
// Its fields are the JSON body, less the empty ones. One that the route names as {name} goes there, a checkbox is true
// or false, and one with `data-list` is split at commas and spaces. The form may have:
//   data-method   in place of POST
//   data-confirm  a question to ask first
//   data-once     to send a `key`, so that the same form sent again, after an answer that was lost, is the same request
//   data-done     what to say afterwards, in which {name} is that field of the answer
//   data-copy     the same, for a text to be copied. Where the answer has no `url`, {url} is this service's
// It gets the event `sending`, whose detail has the body and a list for promises to wait for, and then `sent`.

import { call } from "./calls.js";
import { refresh } from "./live.js";

const NAMED = /{(\w+)}/g;

function valueOf(field) {
  if (field.type === "checkbox") return field.checked;
  return "list" in field.dataset ? field.value.split(/[\s,]+/).filter(Boolean) : field.value;
}

async function send(form) {
  const fields = [...form.elements].filter((field) => field.name && field.value);
  const body = Object.fromEntries(fields.map((field) => [field.name, valueOf(field)]));
  const route = form.dataset.post.replace(NAMED, (_, name) => {
    const value = body[name] ?? "";
    delete body[name];
    return encodeURIComponent(value);
  });
  const box = form.querySelector("textarea");
  const typed = box?.value;
  const waits = [];
  form.dispatchEvent(new CustomEvent("sending", { bubbles: true, detail: { body, waits } }));
  await Promise.all(waits);
  if ("once" in form.dataset) {
    const content = JSON.stringify(body);
    if (form.tried?.content !== content) form.tried = { content, key: crypto.getRandomValues(new Uint32Array(4)).join("-") };
    body.key = form.tried.key;
  }
  const answer = await call(route, form.dataset.method, Object.keys(body).length ? body : undefined);
  const since = box?.value.slice(box.value.startsWith(typed) ? typed.length : 0); // typed while it was on its way
  form.tried = null;
  form.reset();
  if (since) box.value = since;
  form.dispatchEvent(new CustomEvent("sent", { bubbles: true, detail: answer }));
  const filled = (text) => text.replace(NAMED, (_, name) => answer[name] ?? (name === "url" ? location.origin : ""));
  if (form.dataset.done) tell(form, filled(form.dataset.done), "status");
  if (form.dataset.copy) form.querySelector(".told").append(Object.assign(document.createElement("code"), { textContent: filled(form.dataset.copy) }));
  refresh();
}

export function tell(form, text, role = "alert") {
  form.querySelector(".told")?.remove();
  form.append(Object.assign(document.createElement("p"), { className: "told", role, textContent: text }));
}

document.addEventListener("submit", async (event) => {
  const form = event.target;
  if (!form.dataset.post) return;
  event.preventDefault();
  if (form.ariaBusy || (form.dataset.confirm && !confirm(form.dataset.confirm))) return;
  form.ariaBusy = "true";
  form.querySelector(".told")?.remove();
  await send(form).catch((error) => tell(form, error.message));
  form.ariaBusy = null;
});

// A phone's keys have no Shift+Enter, so there Enter begins a line, and the button sends.
document.addEventListener("keydown", (event) => {
  if (matchMedia("(pointer: coarse)").matches) return;
  if (event.key === "Enter" && !event.shiftKey && !event.isComposing && event.target.matches("textarea")) {
    event.preventDefault();
    event.target.form.requestSubmit();
  }
});
