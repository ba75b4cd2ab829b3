// Keeps a page up to date, and sends its forms to /v1. Only the server makes HTML; here, text is set as text.
"use strict";

const meta = (name) => document.querySelector(`meta[name=${name}]`).content;
const pause = (milliseconds) => new Promise((done) => setTimeout(done, milliseconds));
const served = new WeakMap(); // each live element's HTML as the server sent it, before anything was typed or filled in

async function call(route, method = "POST", body = undefined) {
  const url = new URL(route, location);
  url.searchParams.set("sender", meta("person"));
  const headers = { "X-CSRF-Token": meta("csrf"), "Content-Type": "application/json" };
  const response = await fetch(url, { method, headers, body: body && JSON.stringify(body) }).catch(() => {
    throw new Error("Nightdesk can't be reached. Try again.");
  });
  const answer = await response.json().catch(() => ({}));
  if (!response.ok) throw new Error(answer.detail ?? `Nightdesk answered ${response.status}.`);
  return answer;
}

function remember(region) {
  for (const element of region.children) served.set(element, element.outerHTML);
}

// Replaces only the elements that have changed, so that focus, selection and half-typed answers stay.
function merge(old, fresh) {
  const spare = new Set(old.children);
  const link = old.contains(document.activeElement) && document.activeElement.getAttribute("href");
  const wanted = [...fresh.children].map((child) => {
    const html = child.outerHTML;
    const kept = [...spare].find((each) => served.get(each) === html);
    spare.delete(kept);
    if (kept) return kept;
    served.set(child, html);
    return child;
  });
  spare.forEach((element) => element.remove());
  wanted.forEach((element, at) => old.children[at] === element || old.insertBefore(element, old.children[at] ?? null));
  if (link && !old.contains(document.activeElement)) old.querySelector(`a[href="${CSS.escape(link)}"]`)?.focus({ preventScroll: true });
}

let stale = false;
let refreshing = false;

async function refresh() {
  stale = true;
  if (refreshing) return;
  refreshing = true;
  while (stale) {
    stale = false;
    const response = await fetch(location.href).catch(() => null);
    if (response?.redirected) location.assign(response.url); // signed out
    if (response?.ok && !response.redirected) {
      const page = new DOMParser().parseFromString(await response.text().catch(() => ""), "text/html");
      for (const fresh of page.querySelectorAll("[data-live]")) merge(document.getElementById(fresh.id), fresh);
      document.title = page.title || document.title;
      showTimes();
    }
    await pause(500);
  }
  refreshing = false;
}

let events = null;

// A hidden tab lets go of its stream: a browser opens only six connections to one service.
function listen() {
  events?.close();
  if (document.hidden) return;
  const stream = (events = new EventSource("/v1/events"));
  for (const name of ["trigger", "message", "session", "step", "approval"]) stream.addEventListener(name, refresh);
  stream.onopen = () => {
    document.getElementById("offline").hidden = true;
    refresh();
  };
  stream.onerror = () => {
    document.getElementById("offline").hidden = false;
    stream.close();
    refresh();
    setTimeout(() => events === stream && listen(), 2000);
  };
}

function showTimes() {
  const words = new Intl.RelativeTimeFormat("en", { style: "short" });
  for (const element of document.querySelectorAll("time")) {
    const moment = new Date(element.dateTime);
    const minutes = Math.floor((Date.now() - moment) / 60000);
    element.title = moment.toLocaleString();
    if (minutes < 1) element.textContent = "just now";
    else if (minutes < 60) element.textContent = words.format(-minutes, "minute");
    else element.textContent = moment.toLocaleString(undefined, { dateStyle: "medium", timeStyle: "short" });
  }
}

async function watchOutput() {
  for (; ; await pause(3000)) {
    for (const element of document.hidden ? [] : document.querySelectorAll("[data-output]")) {
      element.dataset.command ??= element.textContent;
      const answer = await call(element.dataset.output).catch(() => null);
      const text = answer && `${element.dataset.command}\n${answer.output}`;
      if (text && text !== element.textContent) {
        element.textContent = text;
        element.scrollTop = element.scrollHeight;
      }
    }
  }
}

async function showDiff(route) {
  const { patch } = await call(route);
  const lines = patch ? (await (await fetch(patch.url)).text()).split("\n") : ["Nothing has changed."];
  const styles = { "+": "added", "-": "removed", "@": "meta", d: "file" };
  const element = document.getElementById("diff");
  const shown = lines.length > 5000 ? [...lines.slice(0, 5000), "... `nightdesk apply --dry-run` shows the rest."] : lines;
  element.replaceChildren(
    ...shown.map((line) => Object.assign(document.createElement("span"), { className: styles[line[0]] ?? "", textContent: `${line}\n` })),
  );
  element.hidden = false;
}

async function send(form) {
  const body = Object.fromEntries(new FormData(form));
  if (body.text !== undefined) {
    // The same words sent again, after an answer that was lost, are the same request.
    if (form.sent?.text !== body.text) form.sent = { text: body.text, key: crypto.getRandomValues(new Uint32Array(4)).join("-") };
    body.key = form.sent.key;
  }
  await call(form.dataset.post, form.dataset.method, body.key && body);
  form.sent = null;
  form.reset();
  if (form.dataset.done) tell(form, form.dataset.done);
  refresh();
}

function tell(form, text) {
  form.append(Object.assign(document.createElement("p"), { className: "told", role: "alert", textContent: text }));
}

document.addEventListener("submit", async (event) => {
  const form = event.target;
  if (!form.dataset.post && !form.dataset.diff) return;
  event.preventDefault();
  if (form.ariaBusy || (form.dataset.confirm && !confirm(form.dataset.confirm))) return;
  form.ariaBusy = "true";
  form.querySelector(".told")?.remove();
  await (form.dataset.diff ? showDiff(form.dataset.diff) : send(form)).catch((error) => tell(form, error.message));
  form.ariaBusy = null;
});

document.addEventListener("keydown", (event) => {
  if (event.key === "Enter" && !event.shiftKey && !event.isComposing && event.target.matches("textarea")) {
    event.preventDefault();
    event.target.form.requestSubmit();
  }
});

document.querySelectorAll("[data-live]").forEach(remember);
document.addEventListener("visibilitychange", listen);
setInterval(() => document.hidden || refresh(), 10000); // for what sends no event, such as a machine going away
showTimes();
listen();
watchOutput();
