"""Records what a server process really does, in either version of pdmesh.

Python imports this module at start-up when its folder is on PYTHONPATH. It wraps two functions of
grpc, and touches nothing of pdmesh. Its files go in COMPAT_PROBE_FOLDER:

PID.modules   the file of each pdmesh module that was loaded when the process began to serve
PID.followed  each token that the process has sent on the shared stream, `Decode.Follow`
"""

import os
import sys
from pathlib import Path

import grpc

FOLDER = Path(os.environ["COMPAT_PROBE_FOLDER"])
make_service_handler = grpc.method_handlers_generic_handler
make_stream_handler = grpc.unary_stream_rpc_method_handler


class RecordingSerializer:
    def __init__(self, serialize):
        self._serialize = serialize

    def __call__(self, message):
        if message.DESCRIPTOR.full_name == "pdmesh.v1.FollowResponse":
            with (FOLDER / f"{os.getpid()}.followed").open("a") as file:
                file.writelines(f"{token_id}\n" for token_id in message.token_ids)
        return self._serialize(message)


def record_modules(*arguments, **options):
    modules = [module for name, module in sys.modules.copy().items() if name.startswith("pdmesh")]
    files = [module.__file__ for module in modules]
    (FOLDER / f"{os.getpid()}.modules").write_text("\n".join(files))
    return make_service_handler(*arguments, **options)


def record_stream(behavior, request_deserializer=None, response_serializer=None):
    # An interceptor may build a second handler from the parts of the first.
    if response_serializer and not isinstance(response_serializer, RecordingSerializer):
        response_serializer = RecordingSerializer(response_serializer)
    return make_stream_handler(behavior, request_deserializer, response_serializer)


grpc.method_handlers_generic_handler = record_modules
grpc.unary_stream_rpc_method_handler = record_stream
