"""The scripted server's command line and HTTP."""

import asyncio
import gc
import json
import os
import signal
import ssl
import subprocess
import sys
import time
from contextlib import closing, suppress
from pathlib import Path

from . import decoding, families, language, model, offered, profiler
from .engine import Engine
from .script import follow_live_file, read_script

_STUCK_ENGINE = "import signal, time; signal.signal(signal.SIGTERM, signal.SIG_IGN); time.sleep(300)"


def note(script, **entry):
    if script.journal:
        with open(script.journal, "a") as journal:
            journal.write(json.dumps({"pid": os.getpid(), "time": time.time(), **entry}) + "\n")


def respond(writer, status, body, headers=""):
    data = (body if isinstance(body, str) else json.dumps(body)).encode()
    writer.write(f"HTTP/1.1 {status} X\r\n{headers}content-length: {len(data)}\r\n\r\n".encode() + data)


def refusal(message):
    return {"error": {"message": message, "type": "BadRequestError", "param": None, "code": 400}}


def is_describing(body):
    """The requests by which a server is described count for no fault, and have their own key in the journal."""
    return body.get("cache_salt", "").startswith("describe-")


async def pool(engine, writer, body):
    engine.running += 1
    engine.served += 1
    await asyncio.sleep(
        0.02 if engine.script.vector_fault == "batched" else 0 if engine.script.exact else engine.script.ttft
    )
    respond(writer, 200, families.pooled(engine, body))
    await asyncio.sleep(0)
    engine.running -= 1


async def complete(engine, writer, body):
    fault, limit = (
        "" if is_describing(body) else engine.next_fault(),
        int(engine.flags.get("max-model-len", 4096)),
    )
    if fault == "429":
        engine.script.fault = ""
        return respond(writer, 429, refusal("slow down"), "retry-after: 0.2\r\n")
    if len(model.prompt_of(body)[1]) + body.get("max_tokens", 0) > limit:
        return respond(writer, 400, refusal(f"This model's maximum context length is {limit} tokens"))
    asked = max(body.get("logprobs") or 0, body.get("prompt_logprobs") or 0)
    if asked > (most := engine.script.max_logprobs):
        message = f"Requested sample logprobs of {asked}, which is greater than max allowed: {most}"
        return respond(writer, 400, refusal(message))
    if "prompt_logprobs" in body and engine.script.scoring == "refused":
        return respond(
            writer, 400, refusal("--kv-sharing-fast-prefill produces incorrect logprobs for prompt tokens")
        )
    if not body.get("stream"):
        return respond(writer, 200, engine.whole(body))
    writer.write(b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n")
    is_long = len(model.prompt_of(body)[1]) >= decoding.LONG
    engine.running += 1
    engine.long_prompts += is_long
    held = []
    # Where each event says when it was due, one write will do, at half the cost.
    send = held.append if engine.script.exact and not fault else writer.write
    try:
        async with engine.slots:
            async for data in engine.stream(body, fault):
                event = f"data: {data}\n\n".encode()
                send(b"%x\r\n%s\r\n" % (len(event), event))
    finally:
        engine.running -= 1
        engine.long_prompts -= is_long
    return writer.write(b"".join([*held, b"0\r\n\r\n"]))


async def feature(engine, writer, route, body):
    refused = offered.refusal(engine, route, body)
    if route == "completions":
        refused = refused or families.refusal(engine, route, body)
    if refused:
        return respond(writer, refused[0], refusal(refused[1]))
    answer = await offered.serve(engine, route, families.rendered(engine.script, body))
    if isinstance(answer, dict):
        return respond(writer, 200, answer, "content-type: application/json\r\n")
    events = "".join(f"data: {data}\n\n" for data in [*map(json.dumps, answer), "[DONE]"])
    return respond(writer, 200, events, "content-type: text/event-stream\r\n")


async def route(engine, writer, path, headers, body):
    script, key = engine.script, os.environ.get("VLLM_API_KEY")
    follow_live_file(script)
    if key and "/v1/" in path and headers.get("authorization") != f"Bearer {key}":
        return respond(writer, 401, {"error": "Unauthorized"})
    last = path.rpartition("/")[2]
    if offered.is_featuring(body):
        note(script, path=path, featuring=body)
        return await feature(engine, writer, last, body)
    if last in ("completions", "embeddings", "rerank"):
        note(script, path=path, headers=headers, **{"describing" if is_describing(body) else "body": body})
        if refused := families.refusal(engine, last, body):
            return respond(writer, refused[0], refusal(refused[1]))
        body = families.rendered(script, body) | {"cache": families.cache_key(engine, headers, body)}
        return await (complete if last == "completions" else pool)(engine, writer, body)
    if path.endswith("/v1/models"):
        card = {"id": engine.flags.get("served-model-name", engine.name), "object": "model"}
        own = {
            "owned_by": "vllm",
            "root": engine.name,
            "max_model_len": int(engine.flags.get("max-model-len", 4096)),
        }
        loras = [{"id": name, "root": name, "parent": card["id"]} for name in engine.served_names[1:]]
        return respond(
            writer, 200, {"object": "list", "data": [card if script.hosted else card | own, *loras]}
        )
    name = "" if script.hosted else path.rpartition("/")[2]
    if name == "metrics":
        if "authorization" in headers and not key:
            note(script, scraped_with="a key")
        return respond(writer, *((200, engine.scrape()) if script.metrics == "on" else (500, "broken")))
    if name == "tokenize":
        if "messages" in body and script.template == "none":
            return respond(writer, 400, refusal(families.NO_TEMPLATE))
        return respond(writer, 200, {"tokens": model.prompt_of(families.rendered(script, body))[1]})
    if name == "detokenize":
        return respond(
            writer, 200, {"prompt": "".join(language.TEXTS.get(token, "") for token in body["tokens"])}
        )
    if name in ("start_profile", "stop_profile") and "profiler-config" in engine.flags:
        await (profiler.start if name == "start_profile" else profiler.stop)(engine)
        return respond(writer, 200, "")
    if name in ("version", "health"):
        return respond(writer, 200, {"version": script.version})
    return respond(writer, 404, {"detail": "Not Found"})


async def converse(engine, reader, writer):
    with suppress(asyncio.IncompleteReadError, ConnectionError), closing(writer):
        while True:
            first, *lines = (await reader.readuntil(b"\r\n\r\n")).decode().strip().split("\r\n")
            headers = {name.lower(): value for name, _, value in (line.partition(": ") for line in lines)}
            body = await reader.readexactly(int(headers.get("content-length", 0)))
            await route(
                engine, writer, first.split()[1].partition("?")[0], headers, json.loads(body or b"{}")
            )
            await writer.drain()


async def join_head(script, flags):
    """A node with --headless serves no HTTP. It stays even if the head goes, as one that is stuck in NCCL does."""
    while True:
        with suppress(OSError):
            _, link = await asyncio.open_connection(flags["master-addr"], int(flags["master-port"]))
            break
        await asyncio.sleep(0.02)
    print(f"INFO Launching vLLM headless multiproc executor, rank {flags['node-rank']}", flush=True)
    while script.fault != "die":
        await asyncio.sleep(0.02)
        follow_live_file(script)
    print(script.log, flush=True)
    link.close()
    os._exit(1)


async def await_nodes(flags):
    links = asyncio.Queue()
    await asyncio.start_server(
        lambda *link: links.put_nowait(link), flags["master-addr"], int(flags["master-port"])
    )
    return [await links.get() for _ in range(int(flags["nnodes"]) - 1)]


async def serve(script, flags, name, boot):
    if "headless" in flags:
        await join_head(script, flags)
    engine, tls = Engine(script, flags, name, boot), None
    engine.links = await await_nodes(flags) if "master-addr" in flags else []
    if script.tls:
        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        tls.load_cert_chain(script.tls)
    server = await asyncio.start_server(
        lambda reader, writer: converse(engine, reader, writer),
        flags["host"],
        int(flags["port"]),
        ssl=tls,
        backlog=4096,
    )
    print(f"listening on {server.sockets[0].getsockname()[1]}", flush=True)
    print(f"INFO non-default args: {{'api_key': ['{os.environ.get('VLLM_API_KEY')}']}}", file=sys.stderr)
    print("INFO Model loading took 0.25 GiB memory and 1.5 seconds", file=sys.stderr)
    if script.compile_s:
        print(f"INFO torch.compile took {script.compile_s} s in total", file=sys.stderr)
    print(f"INFO GPU KV cache size: {script.kv_tokens:,} tokens", file=sys.stderr)
    print("INFO:     Application startup complete.", file=sys.stderr, flush=True)
    await server.serve_forever()


def main():
    gc.disable()
    name, *words = sys.argv[2:]
    flags = {
        word[2:]: "true" if following.startswith("--") else following
        for word, following in zip(words, [*words[1:], "--"], strict=False)
        if word.startswith("--")
    }
    script = read_script(os.environ, flags)
    if script.boot == "mute":  # it comes up, and never answers
        script.fault, script.fault_after = "hang", 0
    child = subprocess.Popen([sys.executable, "-c", _STUCK_ENGINE]).pid if script.engine else None
    journal = Path(script.journal)
    boot = journal.read_text().count('"boot": ') if journal.is_file() else 0
    note(
        script,
        boot=name,
        engine=child,
        flags=flags,
        gpus=os.environ.get("CUDA_VISIBLE_DEVICES"),
        env={n: v for n, v in os.environ.items() if n.startswith(("CUDA_", "NVIDIA_", "ZE_", "ONEAPI_"))},
        ssh=os.environ.get("SSH_CONNECTION"),
    )
    signal.signal(signal.SIGTERM, lambda *_: (note(script, end=name), os._exit(0)))
    if script.log and script.fault != "die":
        print(script.log, file=sys.stderr, flush=True)
    time.sleep(3600 if script.boot == "hang" else script.boot_delay)
    if script.boot == "crash":
        sys.exit("RuntimeError: Engine core initialization failed. See root cause above.")
    asyncio.run(serve(script, flags, name, boot))
