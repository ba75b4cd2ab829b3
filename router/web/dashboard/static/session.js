// A session's page: its commands' output as it comes, and its diff. Text is set as text.

import { call, pause } from "./calls.js";
import { tell } from "./forms.js";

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

document.querySelector("[data-diff]").addEventListener("submit", (event) => {
  event.preventDefault();
  showDiff(event.target.dataset.diff).catch((error) => tell(event.target, error.message));
});

watchOutput();
