// Shows each model's workers by role, with those that are lost or unused, and the pairs.

import { $, badge, element, keyed, update } from "./dom.js";
import { clockTime, count, percent, plural } from "./format.js";

const ROLES = ["prefill", "decode"];
const SHOWN_PAIRS = 32;
const RETURN_SHOWN_S = 1800;
const TONES = { ready: "good", agreed: "good", unreachable: "bad", lost: "bad", refused: "bad" };
const SETTING_NAMES = {
  page_size: "page size",
  kv_layout: "layout",
  kv_cache_dtype: "KV type",
  ranks_per_replica: "ranks",
  state_dtype: "state type",
};

const stateBadge = (state) => badge(state, TONES[state] ?? "warning");
const line = (className, text) => text && element("div", className, text);

/** Returns a phrase for each thing that is amiss in a mesh that can serve. */
export function shortfalls(mesh) {
  const phrases = mesh.models.flatMap((model) => {
    if (!model.ready) return [`${model.name} is not ready`];
    const of = mesh.models.length > 1 ? ` of ${model.name}` : "";
    return Object.entries(model.roles)
      .filter(([, { ready, expected }]) => ready < expected)
      .map(([role, { ready, expected }]) => `only ${ready} of ${expected} ${role} workers${of}`);
  });
  const numUnused = mesh.workers.filter((worker) => worker.unused_reason).length;
  return numUnused ? [...phrases, `${plural(numUnused, "worker")} unused`] : phrases;
}

function poolView(pool) {
  const parts = ["in_use", "cached", "quarantined"].map((state) => {
    const part = element("i", state);
    part.style.width = percent(pool[state], pool.total);
    return part;
  });
  const held = pool.quarantined ? `, ${count(pool.quarantined)} in quarantine` : "";
  const text = `${pool.name}: ${count(pool.in_use)} of ${count(pool.total)} in use, ${count(pool.cached)} cached`;
  return [element("div", "pool", ...parts), line("faint", text + held)];
}

function loadView(worker) {
  if (worker.state === "unreachable") return [line("error", "It doesn't answer, so its load is unknown.")];
  const load = `${plural(worker.requests_active, "request")}, ${count(worker.requests_waiting)} waiting`;
  return [line("load", load), ...worker.pools.flatMap(poolView)];
}

function describeEngine(worker) {
  const name = `${worker.engine} ${worker.engine_version}`.trim();
  const lacks = worker.missing_features.length ? `, without ${worker.missing_features.join(", ")}` : "";
  return `engine ${name}${lacks}`;
}

function describeGeometry(worker) {
  if (!worker.page_size) return "loading";
  const ranks = `${worker.num_replicas}×${worker.ranks_per_replica}`;
  return `pages of ${worker.page_size}, ${worker.kv_layout}, ${worker.kv_cache_dtype}, ranks ${ranks}`;
}

function card(key, id, state, ...lines) {
  const heading = element("div", "heading", element("b", "", id), stateBadge(state));
  return keyed(key, element("div", `worker ${state}`, heading, ...lines));
}

function workerCard(worker, isStray, now) {
  const state = worker.unused_reason && worker.state === "ready" ? "unused" : worker.state;
  const revision = worker.revision && `revision ${worker.revision}`;
  const identity = isStray || worker.unused_reason ? [worker.role, worker.model, revision] : [revision];
  const hasReturned = worker.returned_at && now - worker.returned_at < RETURN_SHOWN_S;
  return card(
    worker.incarnation,
    worker.id,
    state,
    line("warning", worker.unused_reason && `Unused: ${worker.unused_reason}.`),
    line("warning", hasReturned && `Was lost, and returned at ${clockTime(worker.returned_at)}.`),
    line("switched", worker.switch_reason && `Switched to ${worker.role}: ${worker.switch_reason}`),
    line("identity", identity.filter(Boolean).join(", ")),
    element("div", "faint", element("span", "engine", describeEngine(worker)), ` at ${worker.address}`),
    line("faint", describeGeometry(worker)),
    ...loadView(worker),
  );
}

function lostCard(worker) {
  return card(worker.id, worker.id, "lost", line("error", `Lost at ${clockTime(worker.lost_at)}, without draining.`));
}

function roleView(mesh, model, role, now) {
  const isOwn = (worker) => worker.model === model.name && worker.role === role;
  const cards = [
    ...mesh.workers.filter(isOwn).map((worker) => workerCard(worker, false, now)),
    ...mesh.lost_workers.filter(isOwn).map(lostCard),
  ];
  const { ready, expected } = model.roles[role];
  const tally = expected ? `${ready} of ${expected} ready` : "none";
  const heading = element("h3", "", element("i", role), `${role} `, element("span", ready < expected ? "warning" : "faint", tally));
  const view = element("div", `role ${role}-role`, heading, element("div", "cards", ...cards));
  view.style.setProperty("--cards", Math.max(1, cards.length));
  return view;
}

function modelView(mesh, model, now) {
  const state = badge(model.ready ? "ready" : "not ready", model.ready ? "good" : "bad");
  const detail = model.reason ?? `${plural(model.answers_active, "answer")} running or waiting`;
  const heading = element("div", "model", element("b", "", model.name), state, element("span", "faint", detail));
  const roles = element("div", "roles", ...ROLES.map((role) => roleView(mesh, model, role, now)));
  return keyed(model.name, element("div", "", mesh.models.length > 1 && heading, roles));
}

function straysView(mesh, now) {
  const strays = mesh.workers.filter((worker) => !mesh.models.some((model) => model.name === worker.model));
  const cards = element("div", "cards", ...strays.map((worker) => workerCard(worker, true, now)));
  return strays.length ? [element("div", "strays", element("h3", "", "Of no served model"), cards)] : [];
}

function describeTerms(pair) {
  if (pair.reason || !pair.transport) return pair.reason ?? "handshake under way";
  const changes = pair.differences.map((each) => `${SETTING_NAMES[each.setting]} ${each.prefill} → ${each.decode}`);
  return `${pair.transport}: ${pair.terms}${changes.length ? ` (${changes.join(", ")})` : ""}`;
}

function pairRows(mesh) {
  const pairs = mesh.workers.flatMap((decode) =>
    decode.pairings.map((pair) => {
      const state = pair.state === "agreed" && decode.unused_reason ? "unused" : pair.state;
      return { ...pair, decode: decode.id, state };
    }),
  );
  // Faults come first, so that a large mesh's many agreements can't hide them.
  pairs.sort((a, b) => Number(a.state === "agreed") - Number(b.state === "agreed"));
  const cells = pairs.slice(0, SHOWN_PAIRS).map((pair) => [pair.prefill, pair.decode, stateBadge(pair.state), describeTerms(pair)]);
  if (pairs.length > SHOWN_PAIRS) cells.push(["", "", "", `and ${count(pairs.length - SHOWN_PAIRS)} more, in /mesh`]);
  return cells.map((row) => element("tr", "", ...row.map((cell) => element("td", "", cell))));
}

/** `now` is the gateway's time. */
export function showWorkers(mesh, now) {
  update($("workers"), [...mesh.models.map((model) => modelView(mesh, model, now)), ...straysView(mesh, now)]);
  const rows = pairRows(mesh);
  update($("pairs"), rows);
  $("pair-table").hidden = !rows.length;
}
