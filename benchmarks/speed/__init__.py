"""Time converted models beside TensorFlow and hand-driven TensorRT. See docs/performance.md."""
