// Keeps each element with `data-live` as the server would render it now. Only the server makes HTML.

import { meta, pause } from "./calls.js";

const served = new WeakMap(); // each live element's HTML as the server sent it, before anything was typed or filled in

export function noteServed(region) {
  for (const element of region.children) served.set(element, element.outerHTML);
}

export function renew(old, fresh) {
  if (served.get(old) !== served.get(fresh)) old.replaceWith(fresh);
}

// Replaces only the elements that have changed, so that focus, selection and half-typed answers stay.
function merge(old, fresh) {
  old.dispatchEvent(new CustomEvent("merging", { detail: fresh }));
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

export async function refresh() {
  stale = true;
  if (refreshing) return;
  refreshing = true;
  while (stale) {
    stale = false;
    const response = await fetch(location.href).catch(() => null);
    if (response?.redirected) location.assign(response.url); // signed out
    if (response?.ok && !response.redirected) {
      const page = new DOMParser().parseFromString(await response.text().catch(() => ""), "text/html");
      const person = page.querySelector("meta[name=person]")?.content;
      if (person && person !== meta("person")) return location.reload(); // someone else has signed in, in another tab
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

export function showTimes() {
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

document.querySelectorAll("[data-live]").forEach(noteServed);
document.addEventListener("visibilitychange", listen);
setInterval(() => document.hidden || refresh(), 10000); // for what sends no event, such as a machine going away
showTimes();
listen();
