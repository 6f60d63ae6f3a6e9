"""Runs in vLLM's environment: prints what its parser says against each command line on stdin."""

import json
import sys
from contextlib import redirect_stderr
from importlib import import_module
from io import StringIO

from pydantic import TypeAdapter
from vllm_flags import serve_arguments, serve_parser

parser = serve_parser()
is_old = import_module("vllm.version").__version__.startswith("0.11.")
tools = import_module("vllm.entrypoints.openai.tool_parsers" if is_old else "vllm.tool_parsers")

refused = {}
for name, argv in json.load(sys.stdin).items():
    try:
        with redirect_stderr(StringIO()) as said:
            parsed = parser.parse_args(["m", *argv])
        parsed.subparser = "serve"
        serve_arguments().validate_parsed_serve_args(parsed)
        if parsed.tool_call_parser:
            tools.ToolParserManager.get_tool_parser(parsed.tool_call_parser)
        if parsed.reasoning_parser:
            import_module("vllm.reasoning").ReasoningParserManager.get_reasoning_parser(
                parsed.reasoning_parser
            )
        if parsed.speculative_config:
            methods = import_module("vllm.config.speculative").SpeculativeMethod
            TypeAdapter(methods).validate_python(parsed.speculative_config["method"])
    except SystemExit:
        refused[name] = said.getvalue().splitlines()[-1]
    except Exception as error:
        refused[name] = str(error)
print(json.dumps(refused))
