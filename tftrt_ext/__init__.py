"""Run TensorFlow SavedModels on TensorRT."""
