"""Runs in vLLM's environment: prints its version, and what its validators say against the bodies on stdin."""

import json
import sys
from importlib import import_module

import vllm.version

HOMES = {
    "ChatCompletionRequest": "openai.chat_completion.protocol",
    "CompletionRequest": "openai.completion.protocol",
    "EmbeddingCompletionRequest": "pooling.embed.protocol",
    "RerankRequest": "pooling.scoring.protocol",
}
ROUTES = dict(zip(("chat/completions", "completions", "embeddings", "rerank"), HOMES, strict=True))
is_old = vllm.version.__version__.startswith("0.11.")
mistral = import_module("vllm.transformers_utils.tokenizers.mistral" if is_old else "vllm.tokenizers.mistral")

complaints = set()
for route, body, is_mistral in json.load(sys.stdin):
    name = ROUTES[route]
    kind = getattr(import_module(f"vllm.entrypoints.{'openai.protocol' if is_old else HOMES[name]}"), name)
    try:
        request = kind.model_validate(body)
        if route.endswith("completions"):
            request.to_sampling_params(body.get("max_tokens", 16), *([None, {}] if is_old else [{}]))
        if is_mistral and route == "chat/completions":
            mistral.validate_request_params(request)
    except Exception as error:
        complaints.add(f"{route}: {error}")
    complaints |= {f"{route} ignores {field}" for field in body.keys() - kind.model_fields.keys()}
print(json.dumps([vllm.version.__version__, sorted(complaints)]))
