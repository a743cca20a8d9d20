"""Call TF Serving's gRPC API. It needs tensorflow-serving-api, but not tftrt_ext.

python serving/grpc_client.py localhost:8500
"""

import argparse

import grpc
import numpy as np
import tensorflow as tf
from tensorflow_serving.apis import predict_pb2, prediction_service_pb2_grpc


def predict(
    channel: grpc.Channel, model: str, inputs: dict[str, np.ndarray]
) -> dict[str, np.ndarray]:
    request = predict_pb2.PredictRequest(model_spec={"name": model})
    for name, array in inputs.items():
        request.inputs[name].CopyFrom(tf.make_tensor_proto(array))
    stub = prediction_service_pb2_grpc.PredictionServiceStub(channel)
    outputs = stub.Predict(request, timeout=30).outputs
    return {name: tf.make_ndarray(tensor) for name, tensor in outputs.items()}


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Send three random images to example.py's model.")
    parser.add_argument("address", help="the server's host:port")
    address = parser.parse_args(arguments).address
    images = np.random.default_rng(0).random((3, 32, 32, 3), np.float32)
    # By default gRPC refuses an answer of more than 4 MB.
    with grpc.insecure_channel(address, [("grpc.max_receive_message_length", -1)]) as channel:
        print(predict(channel, "example", {"images": images}))


if __name__ == "__main__":
    main()
