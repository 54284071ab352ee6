// The pages that list: pipelines, workers and history.

import { button } from "./actions.js";
import { call } from "./api.js";
import { h } from "./dom.js";
import * as format from "./format.js";
import { backfill, badge, card, cause, charts, link, muted, pager, row, table, timeline } from "./parts.js";
import { controls } from "./pipeline.js";

const PARTITIONS_SHOWN = 24;

export async function pipelines(paging, filters) {
  const { offset, limit } = paging;
  const [page, samples] = await Promise.all([call("pipelines", { ...filters, offset, limit }), call("series")]);
  const rows = page.items.map((each) => row(each.name,
    badge(each.health),
    [link(each.name), h("p", { class: "muted" }, route(each))],
    each.causes.length
      ? [cause(each.causes[0]), each.causes.length > 1 && muted(`and ${each.causes.length - 1} more`)]
      : [muted(each.state), backfill(each.backfill)],
    format.duration(each.lag_seconds),
    each.source && !each.log_measured ? "unknown" : format.bytes(each.retained_bytes),
    format.short(each.totals?.changes),
    controls(each)));
  const empty = offset || Object.values(filters).some(Boolean)
    ? "No pipeline matches."
    : "There are no pipelines. Store one with: pumphouse apply FILE";
  const headers = ["Health", "Pipeline", "State", "Lag", "Log kept", "Changes", ""];
  return [charts(samples), card(null, table("pipelines", headers, rows, empty), pager(page, paging))];
}

function route({ kind, source, sinks, runtime, connector }) {
  if (runtime) return `external runtime, ${runtime.coverage}`;
  if (connector) return `Kafka Connect, ${connector.drift}`;
  return source ? `${source.type} → ${Object.values(sinks).map((each) => each.type).join(", ")}` : kind;
}

export async function workers(paging) {
  const page = await call("workers", { offset: paging.offset, limit: paging.limit });
  const rows = page.items.map((each) => {
    const held = Object.entries(each.partitions);
    const path = `workers/${encodeURIComponent(each.id)}/drain`;
    return row(each.id,
      [h("strong", null, each.id), h("p", { class: "muted" }, `${each.host}, pid ${each.pid}`)],
      badge(each.leaving ? "stopping" : each.drained ? "drained" : "running"),
      each.version,
      `${Math.round(each.cpu_percent)}%`,
      format.bytes(each.peak_memory_bytes),
      [held.slice(0, PARTITIONS_SHOWN).map(([id, epoch]) => h("span", { class: "chip" }, id, muted(` epoch ${epoch}`))),
        held.length > PARTITIONS_SHOWN && muted(`and ${held.length - PARTITIONS_SHOWN} more`)],
      each.drained ? button("Undo drain", path, { undo: true }) : button("Drain", path));
  });
  const headers = ["Worker", "State", "Version", "CPU", "Peak memory", "Partitions", ""];
  const empty = "No worker is running. Start one with: pumphouse worker";
  return card(null, table("workers", headers, rows, empty), pager(page, paging));
}

export async function events(paging) {
  const page = await call("history", { offset: paging.offset, limit: paging.limit });
  return card(null, timeline(page.items), pager(page, paging, false));
}
