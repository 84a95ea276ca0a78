// A client for a gateway's gRPC API. Its methods and messages are generated from proto/.

import { type Client, createClient, type Interceptor } from "@connectrpc/connect";
import { createGrpcTransport } from "@connectrpc/connect-node";

import { Inference } from "./gen/pdmesh/v1/inference_pb.js";

export { Code, ConnectError } from "@connectrpc/connect";
export * from "./gen/pdmesh/v1/inference_pb.js";
export * from "./gen/pdmesh/v1/sampling_pb.js";

export interface Options {
  /** The gateway's API key. The default is PDMESH_API_KEY. */
  apiKey?: string;
  /** True to trust the usual authorities, or the PEM text of the one to trust. */
  tls?: boolean | string;
  /** The deadline of each whole call that gives none of its own. */
  timeoutMs?: number;
}

/** `address` is the gateway's gRPC HOST:PORT. */
export function connect(address: string, options: Options = {}): Client<typeof Inference> {
  const key = options.apiKey ?? process.env.PDMESH_API_KEY?.split(",")[0];
  const withKey: Interceptor = (next) => (request) => {
    if (key) request.header.set("authorization", `Bearer ${key}`);
    return next(request);
  };
  const transport = createGrpcTransport({
    baseUrl: `${options.tls ? "https" : "http"}://${address}`,
    nodeOptions: typeof options.tls === "string" ? { ca: options.tls } : {},
    defaultTimeoutMs: options.timeoutMs,
    interceptors: [withKey],
  });
  return createClient(Inference, transport);
}
