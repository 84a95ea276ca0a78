// Lists the running and the latest requests, or those with the id that is being looked for.

import { get } from "./api.js";
import { $, keyOf, setText, update } from "./dom.js";
import { count } from "./format.js";
import { detailsRow, summaryRow } from "./request_rows.js";

const SHOWN_RUNNING = 50;
const SHOWN_ENDED = 15;
const SHOWN_REFUSED = 5;

let wantedId = "";
let shown = new Map(); // These are the requests in the table, by their keys, in its order.
let showsModels = false;
const opened = new Set(); // These keys' details are shown, and their rows stay until they are closed.

const keyFor = (request) => `${request.id} ${request.created} ${request.index}`;
const isRunning = (request) => request.outcome === "running";
const endOf = (request) => request.created + request.duration_s;

export async function fetchRequests() {
  const id = wantedId;
  if (!id) return { id, ...(await get("requests")) };
  try {
    return { id, ...(await get(`requests?id=${encodeURIComponent(id)}`)) };
  } catch (error) {
    if (error.status !== 404) throw error;
    return { id, requests: [] };
  }
}

function latest({ requests, refused }) {
  const ended = requests.filter((request) => !isRunning(request)).sort((a, b) => endOf(b) - endOf(a));
  const kept = ended.slice(0, SHOWN_ENDED);
  const since = ended.length > SHOWN_ENDED ? endOf(kept.at(-1)) : 0;
  return [
    ...requests.filter(isRunning).slice(-SHOWN_RUNNING),
    ...kept,
    ...refused.filter((request) => endOf(request) > since).slice(0, SHOWN_REFUSED),
  ];
}

function describe({ id, requests, refused }) {
  if (id) return requests.length ? "" : "This gateway remembers no request with that id.";
  const numRunning = requests.filter(isRunning).length;
  if (numRunning > SHOWN_RUNNING) return `The oldest ${count(SHOWN_RUNNING)} of those running are shown.`;
  return requests.length + refused.length ? "" : "No request has come yet.";
}

function hasSelection() {
  const selection = getSelection();
  return !selection.isCollapsed && $("requests").contains(selection.anchorNode);
}

function draw() {
  const rows = [...shown].flatMap(([key, request]) => {
    const row = summaryRow(key, request, opened.has(key), showsModels);
    return opened.has(key) ? [row, detailsRow(key, request)] : [row];
  });
  update($("requests"), rows);
}

/** The rows are in order of arrival, so that none moves past another while it is being read. */
export function showRequests(reply, hasSeveralModels) {
  if (reply.id !== wantedId) return;
  showsModels = hasSeveralModels;
  const listed = new Map([...reply.requests, ...(reply.refused ?? [])].map((request) => [keyFor(request), request]));
  // The gateway lists a request for as long as it runs, but under load for only a moment after that.
  for (const [key, old] of shown) shown.set(key, listed.get(key) ?? (isRunning(old) ? { ...old, outcome: "ended" } : old));
  const isPaused = hasSelection();
  if (!isPaused) {
    const pinned = [...opened].map((key) => shown.get(key));
    const requests = [...(reply.id ? reply.requests : latest(reply)), ...pinned];
    requests.sort((a, b) => b.created - a.created || a.index - b.index);
    shown = new Map(requests.map((request) => [keyFor(request), request]));
  }
  setText($("requests-note"), isPaused ? "No rows are added while text is selected." : describe(reply));
  draw();
}

async function find() {
  wantedId = $("wanted").value.trim();
  opened.clear();
  try {
    const reply = await fetchRequests();
    showRequests(reply, showsModels);
    if (reply.id && reply.id === wantedId && shown.size) opened.add(shown.keys().next().value);
    draw();
  } catch (error) {
    setText($("requests-note"), `The search failed: ${error.message}.`);
  }
}

$("find").addEventListener("submit", (event) => {
  event.preventDefault();
  find();
});
$("wanted").addEventListener("input", () => {
  if (wantedId && !$("wanted").value) find();
});
$("requests").addEventListener("click", (event) => {
  const row = event.target.closest(".request");
  if (!row || event.target.closest(".trace")) return;
  if (!opened.delete(keyOf(row))) opened.add(keyOf(row));
  draw();
});
