// Streams an answer, stops another early, and handles an error. Usage: example.js HOST:PORT

import { Code, ConnectError, connect } from "./index.js";

const client = connect(process.argv[2] ?? "127.0.0.1:8001", { timeoutMs: 60_000 });
const { models } = await client.listModels({});
console.log(`model: ${models[0].id}`);

const messages = [{ role: "user", content: "Name three rivers." }];
for await (const piece of client.generate({ messages, maxTokens: 48, temperature: 0 })) {
  process.stdout.write(piece.text);
  if (piece.usage) console.log(`\ntokens: ${piece.usage.completionTokens}`);
}

const stop = new AbortController();
try {
  for await (const _ of client.generate({ messages, ignoreEos: true }, { signal: stop.signal })) {
    stop.abort();
  }
} catch (error) {
  console.log(`stopped: ${Code[ConnectError.from(error).code]}`);
}

try {
  for await (const _ of client.generate({ messages, topP: 2 }));
} catch (error) {
  console.log(`refused: ${ConnectError.from(error).rawMessage}`);
}
