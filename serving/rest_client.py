"""Call TF Serving's REST API. It needs only NumPy.

python serving/rest_client.py localhost:8501
"""

import argparse
import json
import urllib.error
import urllib.request

import numpy as np


def predict(
    address: str, model: str, inputs: dict[str, np.ndarray]
) -> np.ndarray | dict[str, np.ndarray]:
    """The outputs by name. The server leaves out the name if there is only one."""
    request = urllib.request.Request(
        f"http://{address}/v1/models/{model}:predict",
        json.dumps({"inputs": {name: array.tolist() for name, array in inputs.items()}}).encode(),
        {"Content-Type": "application/json"},
    )
    try:
        with urllib.request.urlopen(request, timeout=30) as response:
            outputs = json.load(response)["outputs"]
    except urllib.error.HTTPError as error:
        raise RuntimeError(f"{error.code}: {error.read().decode()}") from None
    if isinstance(outputs, dict):
        return {name: np.array(values) for name, values in outputs.items()}
    return np.array(outputs)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Send three random images to example.py's model.")
    parser.add_argument("address", help="the server's host:port")
    images = np.random.default_rng(0).random((3, 32, 32, 3), np.float32)
    print(predict(parser.parse_args(arguments).address, "example", {"images": images}))


if __name__ == "__main__":
    main()
