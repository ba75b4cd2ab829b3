// Commands' output on a session's page: it follows a running one, and fetches what is left out. Text is set as text.

import { call, pause } from "./calls.js";

const BEHIND_BYTES = 100_000; // from here on, a box skips to the end of the output and leaves a gap
const followed = new Map(); // by route: the box, its last page, and where it is scrolled to
const adopted = new WeakSet();

const make = (tag, properties) => Object.assign(document.createElement(tag), properties);
const ask = (box, query) => call(`${box.dataset.output}?${new URLSearchParams(query)}`);
const isAtEnd = (box) => box.scrollHeight - box.scrollTop - box.clientHeight < 8;
const lost = () => make("span", { className: "gap", textContent: "Some output here was not kept." });

// The server gives only whole pages, as small ones would spell out a secret. If it has masked one, the offsets are off,
// and some lines are shown twice.
function between(page, from, to) {
  const bytes = new TextEncoder().encode(page.output);
  if (bytes.length !== page.end - page.start) return page.output;
  return new TextDecoder().decode(bytes.subarray(Math.max(from - page.start, 0), to - page.start));
}

function offer(gap, from, to) {
  const left = make("span", { role: "status", textContent: `${Math.ceil((to - from) / 1000).toLocaleString()} kB not shown` });
  const button = (textContent, onclick) => make("button", { className: "plain", textContent, onclick });

  async function fill(earlier) {
    if (gap.ariaBusy) return;
    gap.ariaBusy = "true";
    const box = gap.parentElement;
    const page = await ask(box, earlier ? { before: to } : { after: from }).catch((error) => {
      left.textContent = error.message;
    });
    gap.ariaBusy = null;
    if (!page) return;
    if (page.start >= to || page.end <= from || page.start === page.end) return gap.replaceWith(lost());
    const [text, below] = [make("span", { textContent: between(page, from, to) }), box.scrollHeight - box.scrollTop];
    if (earlier) gap.after(text, ...(page.end < to ? [lost()] : []));
    else gap.before(...(page.start > from ? [lost()] : []), text);
    const rest = earlier ? [from, page.start] : [page.end, to];
    if (rest[0] < rest[1]) offer(gap, ...rest);
    else gap.remove();
    if (earlier) box.scrollTop = box.scrollHeight - below; // what was being read stays where it is
    box.focus({ preventScroll: true });
  }

  gap.replaceChildren(button(from ? "Show what follows" : "Show the start", () => fill(false)), left, button("Show earlier output", () => fill(true)));
  return gap;
}

// The last page is fetched again until it is full, since a progress bar redraws what it has printed.
async function follow(view) {
  const { box, last } = view;
  const skips = !last || (last.size - last.end > BEHIND_BYTES && isAtEnd(box));
  const isFull = last && last.end < last.size;
  const page = await ask(box, skips ? {} : { after: isFull ? last.end : last.start });
  const wasAtEnd = isAtEnd(box);
  if (skips || isFull) {
    const from = last?.end ?? 0;
    if (page.start > from) box.append(skips ? offer(make("span", { className: "gap" }), from, page.start) : lost());
    box.append((view.text = new Text()));
  }
  if (page.output.startsWith(view.text.data)) view.text.appendData(page.output.slice(view.text.length)); // keeps a selection
  else view.text.data = page.output;
  view.last = page;
  if (wasAtEnd) view.top = box.scrollTop = box.scrollHeight;
}

// When a command's state changes, the server sends a new box. The old one takes its place, as its reader left it.
function adopt() {
  for (const box of document.querySelectorAll("[data-output]")) {
    const [view, running] = [followed.get(box.dataset.output), "running" in box.dataset];
    if (adopted.has(box)) continue;
    adopted.add(box);
    if (view?.last) {
      box.replaceWith(view.box);
      view.box.scrollTop = view.top;
      Object.assign(view, { running, done: false });
    } else if (running) {
      const fresh = { box, running, top: 0 };
      box.addEventListener("scroll", () => (fresh.top = box.scrollTop));
      followed.set(box.dataset.output, fresh);
    } else {
      followed.delete(box.dataset.output);
      for (const gap of box.querySelectorAll(".gap[data-to]")) offer(gap, Number(gap.dataset.from), Number(gap.dataset.to));
      box.scrollTop = box.scrollHeight;
    }
  }
}

async function watch() {
  for (let more = false; ; await pause(more ? 200 : 2500)) {
    more = false;
    for (const view of document.hidden ? [] : followed.values()) {
      const isBehind = () => view.last && view.last.end < view.last.size;
      if (view.done || !view.box.isConnected || (isBehind() && !isAtEnd(view.box))) continue;
      const { running } = view;
      if (!(await follow(view).then(() => true, () => false))) continue; // its badge says if the machine is away
      view.done = !running && !isBehind();
      more ||= isBehind();
    }
  }
}

new MutationObserver(adopt).observe(document.getElementById("steps"), { childList: true });
adopt();
watch();
