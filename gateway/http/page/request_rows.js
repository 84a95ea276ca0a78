// Draws one entry of /requests: as a row with a waterfall, and in full below that.

import { element, keyed, withAttributes } from "./dom.js";
import { clockTime, count, duration, percent, words } from "./format.js";

const NUM_COLUMNS = 8;
const STAGE_NAMES = {
  tokenize: "tokenizing",
  queue: "decode's queue",
  prefill_queue: "prefill's queue",
  prefill: "prefill",
  transfer: "transfer",
  decode: "decode",
  other: "other",
};

function bar(stage, className, request) {
  const node = element("i", className);
  node.style.left = percent(stage.start_s, request.duration_s);
  node.style.width = percent(stage.duration_s, request.duration_s);
  node.title = `${STAGE_NAMES[stage.name]} on ${stage.worker}: ${duration(stage.duration_s)}`;
  return node;
}

/** Says where a request without a first token is, or was last seen. */
function describeProgress(request) {
  const stage = request.seen_stages.at(-1);
  if (!stage) return request.outcome === "running" && request.first_token_s === null ? "waiting" : "";
  if (stage.name.endsWith("queue")) return `queued on ${stage.worker}`;
  return `${stage.name} on ${stage.worker}: ${count(request.computed_tokens)} of ${count(request.prompt_tokens)}`;
}

const describeError = ({ route, error, decode_workers: decodes }) => (decodes.length ? error : `${route}: ${error}`);

function waterfall(request) {
  const bars = [
    ...request.stages.map((stage) => bar(stage, stage.name, request)),
    ...request.seen_stages.map((stage) => bar(stage, `${stage.name} seen`, request)),
  ];
  const note = request.error ? describeError(request) : describeProgress(request);
  return [
    (bars.length > 0 || !request.error) && element("div", "waterfall", ...bars),
    note && element("div", "note faint", note),
  ];
}

function describeWorkers(request) {
  const seen = request.seen_stages.map((stage) => stage.worker);
  const prefills = [...new Set([...request.prefill_workers, ...seen])].filter((id) => !request.decode_workers.includes(id));
  return [prefills.join(", "), request.decode_workers.join(", ")].filter(Boolean).join(" → ");
}

function outcomeTone(request) {
  if (request.error) return "error";
  return request.outcome === "running" ? "running" : "";
}

export function summaryRow(key, request, isOpen, showsModel) {
  const cell = (className, ...children) => element("td", className, ...children);
  const toggle = withAttributes(element("button", "toggle", clockTime(request.created)), {
    "aria-expanded": isOpen,
    title: "Show the details",
  });
  const tokens = request.prompt_tokens > 0 && `${count(request.prompt_tokens)} + ${count(request.completion_tokens)}`;
  const failovers = request.failovers.map((kind) => element("div", "warning", words(kind)));
  const row = element(
    "tr",
    "request",
    cell("time", toggle),
    cell("id", element("span", "trace", request.trace_id || request.id)),
    cell("workers", describeWorkers(request), showsModel && element("div", "model faint", request.model)),
    cell("tokens", tokens),
    cell("ttft", duration(request.first_token_s)),
    cell("total", duration(request.duration_s)),
    cell(`outcome ${outcomeTone(request)}`, words(request.outcome), ...failovers),
    cell("wide", ...waterfall(request)),
  );
  return keyed(key, row);
}

export function detailsRow(key, request) {
  const id = (text) => text && element("code", "", text);
  const stages = Object.entries(request.first_token_stages).map(([name, seconds]) => `${STAGE_NAMES[name]} ${duration(seconds)}`);
  const facts = {
    "Request id": id(request.id),
    "Reply id": request.response_id !== request.id && id(request.response_id),
    "Trace id": id(request.trace_id),
    Request: `${request.route} from ${request.client}${request.status ? `, status ${request.status}` : ""}`,
    Date: new Date(request.created * 1000).toLocaleDateString(),
    Error: request.error,
    TTFT: stages.length > 0 && `${duration(request.first_token_s)}: ${stages.join(", ")}`,
    Cached: stages.length > 0 && `${count(request.cached_tokens)} of ${count(request.prompt_tokens)} prompt tokens`,
    "KV reads": request.transfer_s > 0 && duration(request.transfer_s),
    ITL: request.max_itl_s && `${duration(request.mean_itl_s)} on average, ${duration(request.max_itl_s)} at most`,
  };
  const items = Object.entries(facts).flatMap(([name, value]) => (value ? [element("dt", "faint", name), element("dd", "", value)] : []));
  const cell = withAttributes(element("td", "", element("dl", "", ...items)), { colspan: NUM_COLUMNS });
  return keyed(`${key} details`, element("tr", "details", cell));
}
