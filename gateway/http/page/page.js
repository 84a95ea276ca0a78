// The gateway's page. Whatever the server sends becomes a text node, and is never parsed as HTML.

const REFRESH_MS = 1000;
const SHOWN_REQUESTS = 15;
const $ = (id) => document.getElementById(id);

let apiKey = ""; // The key is kept only in memory.

function element(tag, className, ...children) {
  const node = document.createElement(tag);
  node.className = className;
  node.append(...children);
  return node;
}

const row = (...cells) => element("tr", "", ...cells.map((cell) => element("td", "", cell)));
const badge = (text, isGood) => element("span", isGood ? "badge good" : "badge", text);
const percent = (part, whole) => `${(100 * part) / (whole || 1)}%`;
const count = (number) => number.toLocaleString("en");

function duration(seconds) {
  if (seconds == null) return "";
  return seconds < 1 ? `${Math.round(seconds * 1000)} ms` : `${seconds.toFixed(1)} s`;
}

async function call(path, options = {}) {
  const headers = apiKey ? { Authorization: `Bearer ${apiKey}` } : {};
  const response = await fetch(path, { ...options, headers });
  if (response.ok) return response;
  const body = await response.json().catch(() => ({}));
  const error = new Error(body.reason ?? body.error?.message ?? response.statusText);
  throw Object.assign(error, { status: response.status });
}

const get = async (path) => (await call(path)).json();

// The mesh.

function poolView(pool) {
  const parts = ["in_use", "cached", "quarantined"].map((state) => {
    const part = element("i", state);
    part.style.width = percent(pool[state], pool.total);
    return part;
  });
  const held = pool.quarantined ? `, ${count(pool.quarantined)} in quarantine` : "";
  const text = `${pool.name}: ${count(pool.in_use)} of ${count(pool.total)} in use, ${count(pool.cached)} cached`;
  return [element("div", "pool", ...parts), element("div", "faint", text + held)];
}

function engineView(worker) {
  const name = `${worker.engine} ${worker.engine_version}`.trim();
  const lacks = worker.missing_features.length ? `, without ${worker.missing_features.join(", ")}` : "";
  return element("div", "faint engine", `engine ${name}${lacks}`);
}

function modelRow(model) {
  const state = badge(model.ready ? "ready" : "not ready", model.ready);
  return row(model.name, state, model.reason ?? `${count(model.answers_active)} answers running or waiting`);
}

function workerView(worker, showsModel) {
  const shape = worker.page_size
    ? `pages of ${worker.page_size}, ${worker.kv_layout}, ${worker.kv_cache_dtype}, ` +
      `ranks ${worker.num_replicas}×${worker.ranks_per_replica}`
    : "loading";
  return element(
    "div",
    "worker",
    element("div", "", element("b", "", worker.id), badge(worker.state, worker.state === "ready")),
    ...(showsModel ? [element("div", "model", worker.model)] : []),
    engineView(worker),
    element("div", "faint", shape + (worker.revision && `, revision ${worker.revision}`)),
    element("div", "", `${worker.requests_active} requests, ${worker.requests_waiting} of them waiting`),
    ...worker.pools.flatMap(poolView),
  );
}

function pairRows(worker) {
  return worker.pairings.map((pair) => {
    const agreement = pair.reason ?? (pair.transport ? `${pair.transport}: ${pair.terms}` : "");
    return row(pair.prefill, worker.id, badge(pair.state, pair.state === "agreed"), agreement);
  });
}

function requestRow(request, showsModel) {
  const bars = request.stages.map((stage) => {
    const bar = element("i", stage.name);
    bar.style.left = percent(stage.start_s, request.duration_s);
    bar.style.width = percent(stage.duration_s, request.duration_s);
    bar.title = `${stage.name} on ${stage.worker}: ${duration(stage.duration_s)}`;
    return bar;
  });
  const trace = element("span", "trace", request.trace_id);
  trace.title = `${request.id}, trace ${request.trace_id}`;
  return row(
    showsModel ? element("div", "", trace, element("span", "faint", request.model)) : trace,
    `${count(request.prompt_tokens)} + ${count(request.completion_tokens)}`,
    duration(request.first_token_s),
    duration(request.duration_s),
    [request.outcome, ...request.failovers].join(", ").replaceAll("_", " "),
    element("div", "waterfall", ...bars),
  );
}

function show(id, nodes) {
  // Leaving an unchanged part alone keeps its selection and its tooltips.
  const old = [...$(id).children];
  if (old.length !== nodes.length || nodes.some((node, at) => !node.isEqualNode(old[at]))) {
    $(id).replaceChildren(...nodes);
  }
}

async function refresh() {
  const whyNotReady = await get("ready").then(() => "", (error) => error.message);
  $("ready").textContent = whyNotReady ? `not ready: ${whyNotReady}` : "ready";
  $("ready").classList.toggle("good", !whyNotReady);
  try {
    const [mesh, { requests }] = await Promise.all([get("mesh"), get("requests")]);
    const hasSeveral = mesh.models.length > 1;
    $("model").textContent = hasSeveral ? `${mesh.models.length} models` : mesh.model;
    show("models", hasSeveral ? mesh.models.map(modelRow) : []);
    show("workers", mesh.workers.map((worker) => workerView(worker, hasSeveral)));
    show("pairs", mesh.workers.flatMap(pairRows));
    show("requests", requests.slice(0, SHOWN_REQUESTS).map((request) => requestRow(request, hasSeveral)));
    $("mesh").hidden = false;
    $("locked").textContent = "";
  } catch (error) {
    $("mesh").hidden = true;
    if (error.status === 401 || error.status === 403) {
      $("unlock").hidden = false;
      $("locked").textContent = error.status === 401 ? "A key is needed." : "The mesh is shown only with the admin key.";
    }
  }
}

$("unlock").addEventListener("submit", (event) => {
  event.preventDefault();
  apiKey = $("key").value.replace(/[^!-~]/g, ""); // A header takes only printable ASCII.
  $("key").value = "";
  refresh();
  listModels();
});

// The chat.

let messages = [];
let runningRequest = null; // While an answer streams, this is the controller that aborts it.

async function listModels() {
  const { data } = await get("v1/models").catch(() => ({ data: [] }));
  show("chosen", data.map((model) => new Option(model.id, model.id)));
  $("chosen").hidden = data.length < 2;
}

async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unread = "";
  for (let part = await reader.read(); !part.done; part = await reader.read()) {
    const lines = (unread + part.value).split("\n\n");
    unread = lines.pop();
    for (const data of lines.map((line) => line.slice("data: ".length))) {
      if (data === "[DONE]") return;
      const event = JSON.parse(data);
      if (event.error) throw new Error(event.error.message);
      yield event;
    }
  }
  throw new Error("the stream ended early");
}

async function ask(content) {
  const reasoning = element("div", "faint");
  const text = element("div", "");
  const turn = element("div", "assistant", reasoning, text);
  const history = messages;
  $("turns").append(element("div", "user", content), turn);
  const question = { role: "user", content };
  const model = $("chosen").hidden ? undefined : $("chosen").value;
  const body = JSON.stringify({ model, messages: [...history, question], stream: true, temperature: 0.6 });
  try {
    const response = await call("v1/chat/completions", { method: "POST", body, signal: runningRequest.signal });
    for await (const event of events(response)) {
      const { delta } = event.choices[0];
      reasoning.append(delta.reasoning_content ?? "");
      text.append(delta.content ?? "");
      $("turns").scrollTop = $("turns").scrollHeight;
    }
  } catch (error) {
    if (error.name !== "AbortError") turn.append(element("div", "error", error.message));
  }
  if (text.textContent) history.push(question, { role: "assistant", content: text.textContent });
}

$("ask").addEventListener("submit", async (event) => {
  event.preventDefault();
  if (runningRequest) return runningRequest.abort();
  const content = $("question").value.trim();
  if (!content) return;
  runningRequest = new AbortController();
  $("question").value = "";
  $("send").textContent = "Stop";
  await ask(content);
  runningRequest = null;
  $("send").textContent = "Send";
});

$("clear").addEventListener("click", () => {
  runningRequest?.abort();
  messages = [];
  $("turns").replaceChildren();
});

listModels();
for (;;) {
  if (!document.hidden) await refresh();
  await new Promise((resolve) => setTimeout(resolve, REFRESH_MS));
}
