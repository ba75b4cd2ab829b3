// The home page's chat: which one is open, replies, and scrolling back.

import "./attachments.js";
import { keep, recall, save } from "./drafts.js";
import { tell } from "./forms.js";
import { noteServed, renew, showTimes } from "./live.js";

const byId = (id) => document.getElementById(id);
const [talk, log, past, chat, box, earlier] = ["talk", "log", "past", "chat", "box", "earlier"].map(byId);
const { text, reply_to: replyTo, about } = box.elements;

// The address holds this tab to its chat. The cookie brings Home back to the one that was last used.
const address = new URL(location);
address.searchParams.set("chat", talk.dataset.chat);
history.replaceState(null, "", address);

function remember() {
  if (document.hidden) return;
  const seconds = talk.dataset.chat === "team" ? 0 : 365 * 86400;
  document.cookie = `${talk.dataset.cookie}=${encodeURIComponent(talk.dataset.chat)}; path=/; max-age=${seconds}; samesite=lax`;
}

function markUnread() {
  for (const tab of byId("chats").children) {
    const [name, latest] = [`seen ${tab.dataset.space}`, Number(tab.dataset.latest)];
    if (recall(name) === null || (tab.ariaCurrent && !document.hidden)) keep(name, latest);
    const unread = !tab.ariaCurrent && latest > (recall(name) ?? latest);
    tab.classList.toggle("unread", unread);
    tab.title = unread ? "It has new messages" : "";
  }
}

function showReply() {
  byId("replying").hidden = !replyTo.value;
  byId("replying").firstChild.textContent = `Replying to ${about.value}`;
}

function reply(ref = "", words = "") {
  [replyTo.value, about.value] = [ref, words];
  showReply();
  save(box);
}

talk.addEventListener("click", (event) => {
  const button = event.target.closest("[data-reply], #replying button");
  if (button) {
    reply(button.dataset.reply, button.dataset.about);
    text.focus();
  }
  const quoted = byId(event.target.closest("[data-line]")?.dataset.line);
  if (quoted && !(event.ctrlKey || event.metaKey)) {
    event.preventDefault();
    quoted.scrollIntoView({ block: "nearest" });
    quoted.animate({ backgroundColor: ["color-mix(in srgb, orange 30%, transparent)", "transparent"] }, 1500);
  }
});
box.addEventListener("keydown", (event) => event.key === "Escape" && !event.isComposing && reply());

let answered = "";
box.addEventListener("sending", () => (answered = replyTo.value));
box.addEventListener("sent", () => {
  if (replyTo.value === answered) reply(); // unless another has been chosen meanwhile
  log.scrollTop = 0; // its end
  if (address.searchParams.has("before")) location.assign(byId("chats").querySelector("[aria-current]").href);
});

function offerEarlier(url) {
  earlier.hidden = !url;
  earlier.href = url;
}

// The server sends only the latest lines. Those that fall out of them move up, unless that would leave a gap.
chat.addEventListener("merging", ({ detail: fresh }) => {
  const lines = [...chat.children];
  const first = lines.findIndex((line) => line.id && line.id === fresh.firstElementChild?.id);
  if (first >= 0) return past.append(...lines.slice(0, first));
  past.replaceChildren();
  offerEarlier(fresh.dataset.earlier);
});

async function linesAt(url) {
  const response = await fetch(url);
  const lines = new DOMParser().parseFromString(await response.text(), "text/html").getElementById("chat");
  noteServed(lines);
  return lines;
}

function isInSight(line) {
  const [own, frame] = [line, log].map((each) => each.getBoundingClientRect());
  return own.bottom > frame.top && own.top < frame.bottom;
}

// Of the earlier lines, those in sight are kept current. So a long history costs no more than a short one.
let renewing = false;
async function renewPast() {
  if (renewing) return;
  renewing = true;
  const due = new Map([...past.children].filter(isInSight).map((line) => [line.id, line]));
  for (const { id, dataset } of [...due.values()].reverse()) {
    if (!due.has(id)) continue;
    const url = new URL(address);
    url.searchParams.set("before", dataset.cursor);
    const lines = await linesAt(url).catch(() => null);
    if (!lines) break; // until the next refresh
    for (const fresh of [...lines.children].filter((line) => due.has(line.id))) {
      renew(due.get(fresh.id), fresh);
      due.delete(fresh.id);
    }
    showTimes();
  }
  renewing = false;
}
chat.addEventListener("merging", () => queueMicrotask(renewPast));
log.addEventListener("scrollend", renewPast);

async function loadEarlier() {
  if (earlier.hidden || earlier.ariaBusy) return;
  const url = earlier.href;
  earlier.ariaBusy = "true";
  try {
    const older = await linesAt(url);
    if (url !== earlier.href) return;
    past.prepend(...[...older.children].filter((line) => line.id && !byId(line.id)));
    offerEarlier(older.dataset.earlier);
    showTimes();
    nearTop.unobserve(earlier); // so that it looks again, as the link may never leave its sight
    nearTop.observe(earlier);
  } catch {
    tell(box, "Earlier messages could not be loaded. Try again.");
  } finally {
    earlier.ariaBusy = null;
  }
}

earlier.addEventListener("click", (event) => {
  event.preventDefault();
  loadEarlier();
});
const nearTop = new IntersectionObserver((seen) => seen.at(-1).isIntersecting && loadEarlier(), { root: log, rootMargin: "300px" });
nearTop.observe(earlier);
new MutationObserver(markUnread).observe(byId("chats"), { childList: true });
for (const name of ["pageshow", "focus", "visibilitychange"]) addEventListener(name, remember);

remember();
markUnread();
showReply();
