# A vLLM with a planted fault: it accepts draft tokens that it should reject. Its text still reads well.
extends: [smollm2-cpu]
env: {PYTHONPATH: benchmarks/planted, PLANTED_FAULT: examples/lenient-drafts.txt}
quality: {audit: {paths: [alone]}}
