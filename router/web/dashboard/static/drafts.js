// Keeps what is typed in a form with `data-draft` in this browser, under that name, until it is sent or its writer
// signs out. That is its textarea, and any field with `data-kept`.

import { meta } from "./calls.js";

const fieldsOf = (form) => [...form.querySelectorAll("textarea, [data-kept]")];
const nameOf = (name) => `nightdesk ${meta("person")} ${name}`;

// A browser may refuse storage, or have no room. Then a draft lasts as long as its page.
export function recall(name) {
  try {
    return JSON.parse(localStorage.getItem(nameOf(name)));
  } catch {
    return null;
  }
}

export function keep(name, value) {
  try {
    if (value === null) localStorage.removeItem(nameOf(name));
    else localStorage.setItem(nameOf(name), JSON.stringify(value));
  } catch {}
}

// Files are too large for localStorage.
function withFiles(act) {
  return new Promise((done, fail) => {
    const opening = indexedDB.open(nameOf("files"));
    opening.onerror = fail;
    opening.onupgradeneeded = () => opening.result.createObjectStore("drafts");
    opening.onsuccess = () => {
      const transaction = opening.result.transaction("drafts", "readwrite");
      const request = act(transaction.objectStore("drafts"));
      transaction.oncomplete = () => done(request.result);
      transaction.onabort = fail;
      opening.result.close();
    };
  }).catch(() => undefined);
}

export const recallFiles = async (form) => (await withFiles((drafts) => drafts.get(form.dataset.draft))) ?? [];
export const keepFiles = (form, files) => withFiles((drafts) => drafts.put(files, form.dataset.draft));

export function save(form) {
  const values = fieldsOf(form).map((field) => field.value);
  keep(form.dataset.draft, values.some(Boolean) ? values : null);
}

const restored = new WeakSet();

function restore() {
  for (const form of document.querySelectorAll("form[data-draft]")) {
    if (restored.has(form)) continue;
    restored.add(form);
    const values = recall(form.dataset.draft);
    if (!values || form.querySelector("textarea").value) continue;
    fieldsOf(form).forEach((field, at) => (field.value = values[at] ?? ""));
  }
}

document.addEventListener("input", ({ target }) => target.form?.dataset.draft && save(target.form));

// It listens on the form itself, which a live page may have dropped by the time that the answer comes.
document.addEventListener("sending", ({ target: form }) => {
  if (form.dataset.draft) form.addEventListener("sent", () => save(form), { once: true });
  if (form.dataset.post === "/v1/signout") {
    withFiles((drafts) => drafts.clear());
    try {
      for (const name of Object.keys(localStorage)) if (name.startsWith(nameOf(""))) localStorage.removeItem(name);
    } catch {}
  }
});

new MutationObserver(restore).observe(document.body, { childList: true, subtree: true });
restore();
