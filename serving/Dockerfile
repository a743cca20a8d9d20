# TF Serving's GPU image, with a server that runs converted models. From the repository's root:
#
#   docker build -f serving/Dockerfile -t tftrt-ext-serving:2.20.0 .
#
# docs/serving.md says what has been checked, and what has not.

ARG TF_SERVING_VERSION=2.20.0
# The version of NVIDIA's packages. Take a build for CUDA 12, which is what the server runs on.
ARG TENSORRT_VERSION=10.16.1.11-1+cuda12.9

# This image has the release's sources in /tensorflow-serving, and its Bazel and compilers.
FROM tensorflow/serving:${TF_SERVING_VERSION}-devel-gpu AS build
ARG TENSORRT_VERSION
ARG PACKAGE=tensorflow_serving/tftrt_ext

# Unpacked rather than installed, since they depend on gigabytes of static libraries.
WORKDIR /tmp/tensorrt
RUN apt-get update \
    && apt-get download \
        "libnvinfer-headers-dev=${TENSORRT_VERSION}" \
        "libnvonnxparsers-dev=${TENSORRT_VERSION}" \
    && for file in ./*.deb; do dpkg-deb --extract "$file" . || exit; done \
    && mkdir -p "/tensorflow-serving/${PACKAGE}/tensorrt_include" \
    && cp usr/include/*-linux-gnu/Nv*.h "/tensorflow-serving/${PACKAGE}/tensorrt_include/" \
    && rm -rf /var/lib/apt/lists/*

WORKDIR /tensorflow-serving
COPY serving/BUILD.bazel ${PACKAGE}/
COPY tftrt_ext/ops ${PACKAGE}/tftrt_ext/ops

# Tools that run during the build link against the driver, so they are given CUDA's stub.
ARG BAZEL_OPTIONS=""
# hadolint ignore=SC2086
RUN --mount=type=cache,target=/root/.cache/bazel \
    ln -sf libcuda.so /usr/local/cuda/lib64/stubs/libcuda.so.1 \
    && LD_LIBRARY_PATH="/usr/local/cuda/lib64/stubs:${LD_LIBRARY_PATH}" \
        bazel build --config=cuda_clang --config=release --copt=-fPIC ${BAZEL_OPTIONS} \
        "//${PACKAGE}:tensorflow_model_server" \
    && cp "bazel-bin/${PACKAGE}/tensorflow_model_server" /usr/local/bin/ \
    && grep -q "TftrtExt>TRTEngineOp" /usr/local/bin/tensorflow_model_server

# The entry point, the ports, MODEL_NAME and MODEL_BASE_PATH stay those of the stock image.
FROM tensorflow/serving:${TF_SERVING_VERSION}-gpu
ARG TENSORRT_VERSION

# The parser is what lets the server build an engine from the bundle.
RUN major="${TENSORRT_VERSION%%.*}" \
    && apt-get update \
    && apt-get install -y --no-install-recommends \
        "libnvinfer${major}=${TENSORRT_VERSION}" \
        "libnvinfer-plugin${major}=${TENSORRT_VERSION}" \
        "libnvonnxparsers${major}=${TENSORRT_VERSION}" \
    && rm -rf /var/lib/apt/lists/*

COPY --from=build /usr/local/bin/tensorflow_model_server /usr/bin/tensorflow_model_server
