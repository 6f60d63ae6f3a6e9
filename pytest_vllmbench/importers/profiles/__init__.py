"""Reading the traces of PyTorch's profiler, as vLLM writes them."""
