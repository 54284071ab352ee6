// Chooses the page, refreshes it, and marks it when it is stale.

import { session } from "./actions.js";
import { call, credentials, takeTokenFromAddress } from "./api.js";
import { patch } from "./dom.js";
import * as lists from "./lists.js";
import { badge } from "./parts.js";
import { pipeline } from "./pipeline.js";

const REFRESH_MS = 1500;
const element = (id) => document.getElementById(id);
const paging = { offset: 0, limit: 50, turnTo };
let latest = 0;
let timer;

function turnTo(offset) {
  paging.offset = offset;
  refresh();
}

function pageNow() {
  const [kind, name] = location.hash.slice(1).split("/");
  if (kind === "pipeline") return pipeline(paging, decodeURIComponent(name));
  if (kind === "workers") return lists.workers(paging);
  if (kind === "history") return lists.events(paging);
  return lists.pipelines(paging, Object.fromEntries(new FormData(element("filters"))));
}

async function refresh() {
  const mine = ++latest;
  clearTimeout(timer);
  let summary, page, trouble;
  try {
    summary = await call("summary");
    session.mayAct = summary.role === "operator";
    page = await pageNow();
  } catch (error) {
    trouble = error;
  }
  if (mine !== latest) return;
  if (page || trouble.status === 404) patch(element("page"), page);
  showVerdict(summary, trouble);
  timer = setTimeout(refresh, document.hidden ? 10 * REFRESH_MS : REFRESH_MS);
}

function showVerdict(summary, trouble) {
  const health = summary?.health ?? "unknown";
  const counts = Object.entries(summary?.counts ?? {}).filter(([, count]) => count);
  const texts = counts.map(([name, count]) => `${count} ${name}`);
  if (summary) texts.push(`${summary.workers} worker${summary.workers === 1 ? "" : "s"}`);
  patch(element("verdict"), [badge(health), texts.join(" · ")]);
  document.title = health === "ready" ? "Pumphouse" : `(${health}) Pumphouse`;
  element("sign-in").textContent = session.mayAct ? credentials.name || "Operator" : "Sign in";
  element("trouble").hidden = !trouble;
  element("trouble").textContent = trouble?.status === 401 ? "Sign in with a token to see this." : trouble?.message;
  // Old figures must not pass for live ones.
  element("page").classList.toggle("stale", Boolean(trouble));
}

function navigate() {
  takeTokenFromAddress();
  element("filters").hidden = Boolean(location.hash);
  for (const each of document.querySelectorAll("nav a")) {
    each.ariaCurrent = each.hash === location.hash ? "page" : null;
  }
  patch(element("page"), []);
  turnTo(0);
}

const dialog = element("credentials");
const fields = dialog.querySelector("form").elements;
element("sign-in").onclick = () => {
  fields.token.value = credentials.token ?? "";
  fields.name.value = credentials.name ?? "";
  dialog.returnValue = "";
  dialog.showModal();
};
dialog.onclose = () => {
  if (dialog.returnValue !== "save") return;
  Object.assign(credentials, { token: fields.token.value.trim(), name: fields.name.value.trim() });
  refresh();
};
element("filters").oninput = () => turnTo(0);
element("filters").onsubmit = (event) => event.preventDefault();
session.refresh = document.onvisibilitychange = refresh;
window.onhashchange = navigate;
navigate();
