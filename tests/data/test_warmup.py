import shutil

import numpy as np
import pytest
import tensorflow as tf

from tests import nets, support
from tftrt_ext.data import warmup
from tftrt_ext.errors import StateError


def test_warm_up_replays_on_every_engine_and_keeps_the_users_records(convnet, tmp_path):
    logs = pytest.importorskip("tensorflow_serving.apis.prediction_log_pb2")
    source = shutil.copytree(convnet, tmp_path / "model")
    own = logs.PredictionLog()
    own.predict_log.request.model_spec.signature_name = "serving_default"
    own.predict_log.request.inputs["images"].CopyFrom(tf.make_tensor_proto(nets.images(1, 8)))
    (source / warmup.FILE).parent.mkdir()
    with tf.io.TFRecordWriter(str(source / warmup.FILE)) as writer:
        writer.write(own.SerializeToString())

    converter = support.converter_for(source, dynamic_shape_profile_strategy="Optimal")
    with pytest.raises(StateError, match="warmup needs requests"):
        converter.save(tmp_path / "out", warmup=True)
    converter.build([nets.images(1, 8), nets.images(4, 64), nets.images(4, 64, seed=1)])
    converter.save(tmp_path / "out", warmup=True)

    records = tf.data.TFRecordDataset(str(tmp_path / "out" / warmup.FILE)).as_numpy_iterator()
    parsed = list(map(logs.PredictionLog.FromString, records))
    assert parsed[0] == own and all(log.ByteSize() < 1000 for log in parsed)
    model, shapes = tf.saved_model.load(tmp_path / "out"), []
    with support.counting() as counts:
        for request in (log.predict_log.request for log in parsed):
            batch = {
                name: tf.io.parse_tensor(t.SerializeToString(), t.dtype)
                for name, t in request.inputs.items()
            }
            scores = support.call(model, batch, request.model_spec.signature_name)["scores"]
            assert np.isfinite(scores).all()
            shapes.append(tuple(batch["images"].shape))
    assert shapes == [(1, 8, 8, 3), (1, 8, 8, 3), (4, 64, 64, 3)]
    assert (counts.engine_runs, counts.fallback_runs, counts.engines_built) == (3, 0, 0)
