"""Side effects on the host: checkpoints, draw buffers and progress."""
