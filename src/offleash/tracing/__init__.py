"""What tracing needs a model for: sketches, probes, targets and replays."""
