// Polls the gateway, hands each reply to the part that shows it, and says how old the page is.

import { askForKey, showAccess } from "./access.js";
import { get } from "./api.js";
import { listModels } from "./chat.js";
import { $, setText } from "./dom.js";
import { clockTime } from "./format.js";
import { fetchHistory, showHistory } from "./history.js";
import { fetchRequests, showRequests } from "./requests.js";
import { shortfalls, showWorkers } from "./workers.js";

const REFRESH_MS = 1000;
const STALE_AFTER_MS = 3500;

let latest = null; // This is the gateway's last whole answer: its `text`, its `tone`, and when it came.
let failure = "";
let chatAccess = "";
let refreshNow = () => {};

const opens = (state) => state === "open" || state === "granted";

function readiness(whyNotReady, mesh) {
  if (whyNotReady) return { text: `not ready: ${whyNotReady}`, tone: "bad" };
  const missing = mesh ? shortfalls(mesh) : [];
  if (missing.length) return { text: `ready, but ${missing.join(", ")}`, tone: "warning" };
  return { text: "ready", tone: "good" };
}

async function whyNotReady() {
  try {
    await get("ready");
    return "";
  } catch (error) {
    if (error.status !== 503) throw error;
    return error.message;
  }
}

async function refreshMesh() {
  const [mesh, requests, history] = await Promise.all([get("mesh"), fetchRequests(), fetchHistory()]);
  const names = mesh.models.map((model) => model.name);
  $("mesh").hidden = false;
  setText($("model"), names.length > 1 ? `${names.length} models` : mesh.model);
  showWorkers(mesh, history.now);
  showHistory(history, names);
  showRequests(requests, names.length > 1);
  return mesh;
}

async function refresh() {
  const [access, reason] = await Promise.all([get("access"), whyNotReady()]);
  showAccess(access);
  if (!opens(access.admin)) $("mesh").hidden = true;
  const mesh = opens(access.admin) ? await refreshMesh() : null;
  // The gateway may have restarted with other models while it was away.
  if (opens(access.client) && (failure || chatAccess !== access.client)) await listModels();
  chatAccess = access.client;
  latest = { ...readiness(reason, mesh), at: Date.now() };
}

/** This runs on its own clock, so that a call that hangs can't keep the page green. */
function showState() {
  const ageMs = latest ? Date.now() - latest.at : 0;
  const isStale = Boolean(failure) || ageMs > STALE_AFTER_MS;
  let state = latest ?? { text: "connecting", tone: "" };
  if (failure) state = { text: failure, tone: "bad" };
  else if (isStale) state = { text: "waiting for the gateway", tone: "warning" };
  setText($("ready"), state.text);
  $("ready").className = `badge ${state.tone}`;
  $("mesh").classList.toggle("stale", isStale);
  const age = latest && `last heard from at ${clockTime(latest.at / 1000)}, ${Math.round(ageMs / 1000)} s ago`;
  setText($("age"), isStale ? age : "");
}

askForKey(() => refreshNow());
document.addEventListener("visibilitychange", () => refreshNow());
setInterval(showState, REFRESH_MS / 2);
for (;;) {
  if (!document.hidden) {
    failure = await refresh().then(() => "", (error) => error.message);
    showState();
  }
  await new Promise((resolve) => {
    refreshNow = resolve;
    setTimeout(resolve, REFRESH_MS);
  });
}
