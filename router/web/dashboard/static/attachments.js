// The files of the chat's next message: chosen, pasted or dropped.

import { keepFiles, recallFiles } from "./drafts.js";
import { tell } from "./forms.js";

const box = document.getElementById("box");
const list = document.getElementById("attached");
const { text, chooser, attach } = box.elements;
const limits = JSON.parse(box.dataset.limits);
const make = (tag, properties) => Object.assign(document.createElement(tag), properties);

let files = [];
let sending = [];

function show(chosen) {
  files = chosen;
  list.hidden = text.required = !files.length;
  list.replaceChildren(
    ...files.map((file) => {
      const remove = make("button", { type: "button", className: "plain", textContent: "✕", ariaLabel: `Remove ${file.name}` });
      remove.onclick = () => {
        change(files.filter((other) => other !== file));
        text.focus();
      };
      const chip = make("li", { className: "chip" });
      chip.append(make("span", { textContent: file.name }), remove);
      return chip;
    }),
  );
}

function change(chosen) {
  show(chosen);
  keepFiles(box, files);
}

function add(more) {
  const all = [...files, ...more];
  box.querySelector(".told")?.remove();
  if (all.length > limits.files) tell(box, `Nothing was added: a message may have ${limits.files} files.`);
  else if (all.reduce((sum, file) => sum + file.size, 0) > limits.bytes)
    tell(box, `Nothing was added: a message's files may have ${limits.bytes / 2 ** 20} MiB in all.`);
  else change(all);
  text.focus();
}

function encoded(file) {
  return new Promise((done, fail) => {
    const reader = new FileReader();
    reader.onload = () => done({ name: file.name.slice(-200), content: file.size ? reader.result.split(",").at(-1) : "" });
    reader.onerror = () => fail(new Error(`${file.name} can't be read. It may be a folder, or have changed. Remove it.`));
    reader.readAsDataURL(file);
  });
}

attach.addEventListener("click", () => chooser.click());
chooser.addEventListener("change", () => {
  add([...chooser.files]);
  chooser.value = "";
});
text.addEventListener("paste", (event) => {
  const { files: pasted, types } = event.clipboardData;
  // A spreadsheet's cells come with a picture of themselves, and it is their text that is meant.
  if (!pasted.length || (types.includes("text/html") && types.includes("text/plain"))) return;
  event.preventDefault();
  add([...pasted]);
});
for (const name of ["dragover", "drop"]) {
  document.getElementById("talk").addEventListener(name, (event) => {
    if (!event.dataTransfer.types.includes("Files")) return;
    event.preventDefault();
    if (name === "drop") add([...event.dataTransfer.files]);
  });
}

box.addEventListener("sending", ({ detail: { body, waits } }) => {
  sending = files;
  if (!body.text?.trim() && files.length) body.text = `Attached: ${files.map((file) => file.name).join(", ")}`;
  if (!body.text?.trim()) waits.push(Promise.reject(new Error("Write a message, or attach a file.")));
  else if ([...body.text].length > limits.chars)
    waits.push(Promise.reject(new Error(`A message may have ${limits.chars.toLocaleString("en")} characters. Attach a longer text as a file.`)));
  else if (files.length) waits.push(Promise.all(files.map(encoded)).then((all) => (body.files = all)));
});
box.addEventListener("sent", () => change(files.filter((file) => !sending.includes(file))));

recallFiles(box).then((kept) => show([...kept, ...files]));
