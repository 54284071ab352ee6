// Buttons that change something, and their outcomes.

import { call } from "./api.js";
import { h, patch } from "./dom.js";

const SHOWN_SECONDS = 12;
const running = new Set();
let outcomes = [];

export const session = { mayAct: false, refresh: () => {} };

// `ask` returns extra query parameters, or null if the person cancels.
export function button(label, path, query = {}, ask = () => ({})) {
  const key = `${path} ${JSON.stringify(query)}`;
  async function act() {
    const more = ask();
    if (!more) return;
    running.add(key);
    const outcome = { kind: "waiting", lines: [`${label}…`] };
    show([...outcomes, outcome]);
    session.refresh();
    try {
      const done = await call(path, { ...query, ...more }, "POST");
      Object.assign(outcome, { kind: "done", lines: done.outcome });
      setTimeout(() => dismiss(outcome), SHOWN_SECONDS * 1000);
    } catch (error) {
      Object.assign(outcome, { kind: "failed", lines: [`${label} failed.`, error.message] });
    }
    running.delete(key);
    show(outcomes);
    session.refresh();
  }
  const title = session.mayAct ? null : "Sign in with the operator's token to do this.";
  return h("button", { key, title, disabled: !session.mayAct || running.has(key), onclick: act }, label);
}

const dismiss = (outcome) => show(outcomes.filter((each) => each !== outcome));

function show(now) {
  outcomes = now;
  patch(document.getElementById("outcomes"), outcomes.map((outcome) =>
    h("div", { class: `outcome ${outcome.kind}` },
      h("div", null, outcome.lines.map((line) => h("p", null, line))),
      h("button", { "aria-label": "Dismiss", onclick: () => dismiss(outcome) }, "×"))));
}
