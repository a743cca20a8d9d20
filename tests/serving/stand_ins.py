"""Servers on loopback that speak TF Serving's Predict protocols. They are not TF Serving."""

import contextlib
import http.server
import json
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import tensorflow as tf

from tests import support


class Batcher:
    """Pads a request to the next allowed size, as TF Serving pads a batch."""

    def __init__(self, name, folder, sizes):
        self.name, self._model, self._sizes = name, tf.saved_model.load(folder), sizes

    def __call__(self, inputs, signature=""):
        (rows,) = {len(array) for array in inputs.values()}
        size = min(size for size in self._sizes if size >= rows)
        padded = {name: np.resize(x, (size, *x.shape[1:])) for name, x in inputs.items()}
        outputs = support.call(self._model, padded, signature or "serving_default")
        return {name: array[:rows] for name, array in outputs.items()}


@contextlib.contextmanager
def rest_server(batcher):
    """Yields its address."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            if self.path != f"/v1/models/{batcher.name}:predict":
                return self.reply(404, error=f"no model at {self.path}")
            outputs = batcher({name: np.array(x) for name, x in request["inputs"].items()})
            named = {name: array.tolist() for name, array in outputs.items()}
            self.reply(200, outputs=named if len(named) > 1 else named.popitem()[1])

        def reply(self, status, **body):
            self.send_response(status)
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        try:
            yield f"127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


@contextlib.contextmanager
def grpc_server(batcher):
    """Yields its address. The service and its messages are tensorflow-serving-api's."""
    import grpc
    from tensorflow_serving.apis import predict_pb2, prediction_service_pb2_grpc

    class Service(prediction_service_pb2_grpc.PredictionServiceServicer):
        def Predict(self, request, context):
            if request.model_spec.name != batcher.name:
                context.abort(grpc.StatusCode.NOT_FOUND, f"no model {request.model_spec.name}")
            inputs = {name: tf.make_ndarray(x) for name, x in request.inputs.items()}
            outputs = batcher(inputs, request.model_spec.signature_name)
            return predict_pb2.PredictResponse(
                outputs={name: tf.make_tensor_proto(array) for name, array in outputs.items()}
            )

    server = grpc.server(ThreadPoolExecutor(1))
    prediction_service_pb2_grpc.add_PredictionServiceServicer_to_server(Service(), server)
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    try:
        yield f"127.0.0.1:{port}"
    finally:
        server.stop(None).wait()
