// The chat box. A message that is sent during an answer waits for that answer's end.

import { get, stream } from "./api.js";
import { $, element, offer } from "./dom.js";

const TEMPERATURE = 0.6;
const NEAR_END_PIXELS = 24;

let messages = [];
let waiting = []; // These are the messages yet to be sent, each with its `content` and its `node`.
let answering = null; // While an answer streams, this is the controller that aborts it.

export async function listModels() {
  const { data } = await get("v1/models");
  offer($("chosen"), data.map((model) => model.id));
}

/** Makes a change, and follows it only if the reader was already at the end. */
function keepingPlace(change) {
  const turns = $("turns");
  const wasAtEnd = turns.scrollHeight - turns.scrollTop - turns.clientHeight < NEAR_END_PIXELS;
  change();
  if (wasAtEnd) turns.scrollTop = turns.scrollHeight;
}

/** An error stands beside the input, where it is in sight however far the turns have scrolled. */
function showError(text) {
  keepingPlace(() => {
    $("chat-error").textContent = text;
    $("chat-error").hidden = !text;
  });
}

function describeFailure(error) {
  if (error.status === 401) return "The chat needs an API key. Enter it at the top of the page.";
  return `The answer failed: ${error.message}.`;
}

function fitInput() {
  const input = $("question");
  input.style.height = "auto";
  input.style.height = `${input.scrollHeight + input.offsetHeight - input.clientHeight}px`;
}

async function answer({ content, node }, signal) {
  const reasoning = element("div", "faint");
  const text = element("div", "text");
  const turn = element("div", "assistant streaming", reasoning, text);
  const history = messages;
  const question = { role: "user", content };
  const model = $("chosen").hidden ? undefined : $("chosen").value;
  const body = { model, messages: [...history, question], stream: true, temperature: TEMPERATURE };
  let ending = "";
  node.classList.remove("waiting");
  keepingPlace(() => node.after(turn));
  try {
    for await (const event of stream("v1/chat/completions", body, signal)) {
      const { delta, finish_reason: finishReason } = event.choices[0];
      keepingPlace(() => {
        if (delta.reasoning_content) reasoning.append(delta.reasoning_content);
        if (delta.content) text.append(delta.content);
      });
      if (finishReason === "length") ending = "Cut off: the answer reached its limit on tokens.";
    }
  } catch (error) {
    if (signal.aborted) {
      ending = "Stopped.";
    } else {
      ending = turn.textContent ? "Cut off by an error." : "Not answered.";
      showError(describeFailure(error));
    }
  }
  turn.classList.remove("streaming");
  if (ending) keepingPlace(() => turn.append(element("div", "ending", ending)));
  if (text.textContent) history.push(question, { role: "assistant", content: text.textContent });
}

async function answerAll() {
  $("stop").hidden = false;
  while (waiting.length) {
    answering = new AbortController();
    await answer(waiting.shift(), answering.signal);
  }
  answering = null;
  $("stop").hidden = true;
}

$("ask").addEventListener("submit", (event) => {
  event.preventDefault();
  const content = $("question").value.trim();
  if (!content) return;
  const node = element("div", "user waiting", content);
  $("question").value = "";
  fitInput();
  showError("");
  $("turns").append(node);
  $("turns").scrollTop = $("turns").scrollHeight;
  waiting.push({ content, node });
  if (!answering) answerAll();
});

$("question").addEventListener("input", fitInput);
$("question").addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  $("ask").requestSubmit();
});
$("stop").addEventListener("click", () => answering?.abort());
$("clear").addEventListener("click", () => {
  waiting = [];
  messages = [];
  answering?.abort();
  showError("");
  $("turns").replaceChildren();
});
