// The page sections for external runtimes and Kafka Connect connectors.

import * as format from "./format.js";
import { badge, card, row, table } from "./parts.js";

export function runtime({ coverage, takeover, captures, reporters }) {
  const rows = captures.map(({ name, last, freshness_seconds: age, is_current: current, lag_seconds: lag }) => row(name, name,
    badge(!last ? "unreported" : current || last.observation.outcome === "failed" ? last.observation.outcome : "silent"), format.duration(age),
    format.duration(lag), format.count(last?.total_changes),
    last?.observation.checkpoint, last?.reporter, last?.edge_node));
  const headers = ["Capture", "Outcome", "Report age", "Lag", "Changes", "Checkpoint", "Reporter", "Edge node"];
  const reporterRows = reporters.map((each) => row(each.name, each.name, badge(each.state), each.edge_node, each.refusal));
  return [
    card(`Captures: ${coverage}`, table("", headers, rows, "This runtime has no captures.")),
    card(takeover ? `Reporters: takeover ${takeover}` : "Reporters",
      table("", ["Reporter", "State", "Edge node", "Last refusal"], reporterRows, "No reporter has reported yet.")),
  ];
}

export function connector({ mode, drift, seen }) {
  const known = drift === "unknown" ? { tasks: [], differences: [] } : seen;
  const tasks = known.tasks.map((each) => row(each.id, each.id, badge(each.state.toLowerCase()), each.worker, each.exception));
  const differences = known.differences.map((each) => row(each.key, each.key, each.live, each.declared));
  return [
    card(`Tasks, in mode ${mode}`, table("", ["Task", "State", "Worker", "Exception"], tasks, "No tasks are known.")),
    card(`Settings: ${drift}`, table("", ["Key", "Live", "Declared"], differences, "No differences are known.")),
  ];
}
