// A session's diff: asks for a newer one when the page says that it is behind, and takes comments on lines.

import { call, pause } from "./calls.js";
import { refresh } from "./live.js";

const diff = document.getElementById("diff");
const comments = new Map(); // the open forms, by the place that each is about

async function keepCurrent() {
  for (; ; await pause(2000)) {
    const behind = !document.hidden && document.querySelector("[data-behind]");
    if (behind) await call(behind.dataset.behind).then(refresh, refresh); // the page says what went wrong
  }
}

function about(row) {
  const [old, fresh, code] = row.children;
  const path = row.closest("[data-path]").dataset.path;
  const sign = row.matches(".added") ? "+" : row.matches(".removed") ? "-" : " ";
  const place = `${path}:${fresh.textContent || `${old.textContent} (before)`}`;
  return { path, place, quote: sign + [...code.textContent].slice(0, 200).join("") };
}

function comment(row) {
  const line = about(row);
  if (!comments.has(line.place)) {
    const form = document.getElementById("comment").content.firstElementChild.cloneNode(true);
    const close = () => {
      comments.delete(line.place);
      form.previousElementSibling?.querySelector("button")?.focus({ preventScroll: true });
      form.remove();
    };
    form.addEventListener("sending", ({ detail: { body } }) => {
      body.text = `On this line of ${diff.dataset.session}'s changes:\n\n    ${line.place}\n    ${line.quote}\n\n${body.text}`;
    });
    form.addEventListener("sent", close);
    form.querySelector("[data-cancel]").addEventListener("click", close);
    comments.set(line.place, { form, line });
    row.after(form);
  }
  comments.get(line.place).form.elements.text.focus();
}

// A newer diff replaces a file's rows. What is being typed goes back under its line, or else above the diff.
function putBack() {
  for (const { form, line } of comments.values()) {
    if (form.isConnected) continue;
    const file = [...diff.querySelectorAll("[data-path]")].find((each) => each.dataset.path === line.path);
    const same = [...(file?.querySelectorAll(".row:has(button)") ?? [])].filter((row) => about(row).quote === line.quote);
    const row = same.find((each) => about(each).place === line.place) ?? (same.length === 1 ? same[0] : null);
    if (row) row.after(form);
    else {
      form.firstElementChild.textContent = `This line has changed since: ${line.place}\n${line.quote}`;
      diff.parentElement.before(form);
    }
    if (document.activeElement === document.body) form.elements.text.focus();
  }
}

diff.addEventListener("click", ({ target }) => target.matches(".row > button") && comment(target.parentElement));
new MutationObserver(putBack).observe(diff, { childList: true });

// The form does not hold the diff's state, or a newer diff would replace it, with all that was typed.
document.addEventListener("sending", ({ target, detail }) => {
  if (target.matches("[data-pull]")) detail.body.state = document.getElementById("total").dataset.state;
});

// Nor is it lost while the session works for a moment, and no pull request is on offer.
const typed = new Map();
const offers = document.getElementById("offers");
offers.addEventListener("input", ({ target }) => typed.set(target.closest("details").id, target.form));
offers.addEventListener("keydown", (event) => event.target.matches("textarea") && event.stopPropagation()); // Enter is a new line
new MutationObserver(() => {
  for (const [id, form] of typed) {
    const details = document.getElementById(id);
    if (!details || form.isConnected) continue;
    details.querySelector("form").replaceWith(form);
    details.open = true;
  }
}).observe(offers, { childList: true });

keepCurrent();
