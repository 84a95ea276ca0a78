// Plots a model's TTFT, ITL and load from /history, and lists and marks the workers' events.

import { get } from "./api.js";
import { $, element, offer, update } from "./dom.js";
import { clockTime, count, duration } from "./format.js";
import { plot, timeAt } from "./plot.js";

const KEPT_S = 1800;
const SHOWN_EVENTS = 5;
const MARKED_KINDS = ["switched", "lost", "returned"];
const SENTENCES = {
  joined: ({ worker, role }) => `${worker} joined as a ${role} worker`,
  left: ({ worker }) => `${worker} drained and left`,
  lost: ({ worker }) => `${worker} was lost`,
  returned: ({ worker }) => `${worker} returned`,
  switched: ({ worker, role, reason }) => `${worker} switched to ${role}${reason && `: ${reason}`}`,
};

let history = null; // This is the last reply, with the points of the earlier ones too.
let frame = null;
let pointedTime = null;

/** Fetches only the points that the page lacks. */
export async function fetchHistory() {
  const reply = await get(`history?since=${history?.now ?? 0}`);
  if (history?.started !== reply.started) return history ? get("history") : reply;
  for (const [name, points] of Object.entries(reply.points)) {
    points.unshift(...history.points[name].filter((point) => point.time > reply.now - KEPT_S));
  }
  return reply;
}

function samplesOf(points, valueOf) {
  return points
    .map((point) => ({ start: point.time - point.interval_s, end: point.time, value: valueOf(point) }))
    .filter(({ value }) => value != null);
}

/** The gateway adds no point while it is idle, so a load is zero between the points. */
function withIdleTime(points, start) {
  const idle = { requests: 0, busy: 0 };
  const idlePoint = (from, to) => (to - from > 1 ? [{ time: to, interval_s: to - from, prefill: idle, decode: idle }] : []);
  let reached = Math.max(start, history.started);
  const filled = points.flatMap((point) => {
    const gap = idlePoint(reached, point.time - point.interval_s);
    reached = point.time;
    return [...gap, point];
  });
  // The interval that is under way has no point yet, though it may not be idle.
  const isBusy = history.now - reached < 2 * history.interval_s;
  return isBusy ? filled : [...filled, ...idlePoint(reached, history.now)];
}

function charts(points, start) {
  const latency = (title, field) => ({
    title,
    format: duration,
    leastTop: 0.002,
    series: ["p50", "p99"].map((name) => ({
      name,
      className: name,
      samples: samplesOf(points, (point) => point[field]?.[`${name}_s`]),
    })),
  });
  const filled = withIdleTime(points, start);
  const byRole = (field) =>
    ["prefill", "decode"].map((role) => ({ name: role, className: role, samples: samplesOf(filled, (point) => point[role][field]) }));
  return [
    latency("TTFT", "ttft"),
    latency("ITL", "itl"),
    { title: "Time busy", format: (share) => `${Math.round(100 * share)}%`, leastTop: 1, series: byRole("busy") },
    { title: "Running or waiting", format: count, leastTop: 2, series: byRole("requests") },
  ];
}

function eventView(event) {
  const text = SENTENCES[event.kind](event);
  return element("li", event.kind, element("span", "faint", clockTime(event.time)), element("i", ""), element("span", "", text));
}

function draw() {
  if (!history || $("mesh").hidden) return;
  const name = $("plotted").value;
  const end = history.now;
  const start = end - Number($("window").value);
  const events = history.events.filter((event) => event.model === name && event.time > start);
  const marks = events
    .filter((event) => MARKED_KINDS.includes(event.kind))
    .map((event) => ({ ...event, text: SENTENCES[event.kind](event) }));
  const width = Math.floor(parseFloat(getComputedStyle($("plots")).gridTemplateColumns));
  frame = { width, start, end, marks, pointedTime };
  const points = history.points[name].filter((point) => point.time > start);
  update($("plots"), charts(points, start).map((chart) => plot(chart, frame)));
  update($("events"), events.slice(-SHOWN_EVENTS).reverse().map(eventView));
}

export function showHistory(latest, modelNames) {
  history = latest;
  offer($("plotted"), modelNames);
  draw();
}

function point(event) {
  const drawing = event.type === "pointermove" && event.target.closest("svg");
  pointedTime = drawing ? timeAt(event.clientX - drawing.getBoundingClientRect().left, frame) : null;
  draw();
}

$("plots").addEventListener("pointermove", point);
$("plots").addEventListener("pointerleave", point);
$("plotted").addEventListener("change", draw);
$("window").addEventListener("change", draw);
addEventListener("resize", draw);
