# A vLLM with a planted fault: while it decodes, it loses some writes to its KV cache. Its text still reads well.
extends: [smollm2-cpu]
env: {PYTHONPATH: benchmarks/planted, PLANTED_FAULT: examples/lost-writes.txt}
quality: {audit: {paths: [alone]}}
