"""Pure functions from tensors, options and hosts to buckets."""
