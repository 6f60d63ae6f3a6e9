"""A stand-in for `vllm serve` with known timings and faults. It needs only the standard library."""
