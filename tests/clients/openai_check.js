// Drives the gateway at OPENAI_BASE_URL with the openai package, and prints what it got.

import OpenAI from "openai";

const client = new OpenAI({ maxRetries: 0 });
const model = (await client.models.list()).data[0].id;
const messages = [{ role: "user", content: "the quick brown fox" }];
const greedy = { model, messages, temperature: 0, max_completion_tokens: 12 };
const parameters = { type: "object", properties: { on: { type: "boolean" } }, required: ["on"], additionalProperties: false };
const tools = [{ type: "function", function: { name: "lamp", parameters, strict: true } }];
const response_format = { type: "json_schema", json_schema: { name: "lamp", schema: parameters } };
const failure = (call) => call.then(() => null, (error) => [error.constructor.name, error.param]);

const whole = await client.chat.completions.create(greedy);
const streamed = await client.chat.completions.stream({ ...greedy, n: 2 }).finalChatCompletion();
const called = await client.chat.completions.stream({ model, messages, tools, tool_choice: "required" }).finalMessage();
const shaped = await client.chat.completions.parse({ model, messages, response_format });
const batch = await client.completions.create({ model, prompt: ["a", "b"], max_tokens: 2, echo: true });

console.log(
  JSON.stringify({
    whole: whole.choices[0].message.content,
    streamed: streamed.choices.map((choice) => choice.message.content),
    called: called.tool_calls.map((call) => [call.function.name, call.function.parsed_arguments]),
    shaped: shaped.choices[0].message.parsed,
    echoed: batch.choices.map((choice) => choice.text[0]),
    refused: await failure(client.chat.completions.create({ ...greedy, top_p: 2 })),
    locked: await failure(client.withOptions({ apiKey: "wrong" }).models.list()),
  }),
);
