"""small_server.py NAME PORT: an OpenAI-like server whose answers say who gave them.

Like vLLM, it refuses any model name but its own. With GPU_MIB it holds that much GPU memory.
"""

import asyncio
import hashlib
import json
import os
import sys
import uuid

from aiohttp import web

NAME, BORN = sys.argv[1], uuid.uuid4().hex
SERVED = f"org/{NAME}-1B"
counts = {"begun": 0, "cancelled": 0}
buffers = None
if os.path.exists(f"{NAME}.broken"):
    sys.exit("the weights are damaged")
if size := os.environ.get("GPU_MIB"):
    from tests.gpu.programs import Buffers

    buffers = Buffers([int(size) << 20])


def check(model):
    if model != SERVED:
        raise web.HTTPNotFound(text=f"{model} is not {SERVED}")


async def models(request):
    return web.json_response({"data": [{"id": SERVED}]})


async def complete(request):
    asked = await request.json()
    check(asked["model"])
    answer = {"id": BORN, "model": SERVED, "prompt": asked.get("prompt")}
    answer["choices"] = [{"text": buffers.digest() if buffers else NAME}]
    counts["begun"] += 1
    try:
        if not asked.get("stream"):
            await asyncio.sleep(asked.get("pause", 0))
            return web.json_response(answer)
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        event = f"data: {json.dumps(answer)}\n\n".encode()
        for _ in range(asked["max_tokens"]):
            await response.write(event)
            await asyncio.sleep(asked.get("pause", 0))
        await response.write_eof(b"data: [DONE]\n\n")
        return response
    except (asyncio.CancelledError, ConnectionError):
        counts["cancelled"] += 1
        raise


async def transcribe(request):
    counts["begun"] += 1
    form = await request.post()
    check(form["model"])
    digest = hashlib.sha1(form["file"].file.read()).hexdigest() if "file" in form else ""
    return web.json_response({"text": f"{NAME} {form.get('prompt')} {digest}"})


async def state(request):
    asked = {"target": request.raw_path, "key": request.headers.get("Authorization")}
    asked["body"] = hashlib.sha1(await request.read()).hexdigest()
    return web.json_response({"name": NAME, "born": BORN, "env": {**os.environ}, **counts, **asked})


async def crash(request):
    os._exit(7)


app = web.Application(client_max_size=1 << 30)
app.router.add_get("/v1/models", models)
app.router.add_post("/v1/completions", complete)
app.router.add_post("/v1/audio/transcriptions", transcribe)
app.router.add_route("*", "/state{rest:.*}", state)
app.router.add_post("/crash", crash)
web.run_app(
    app,
    host="127.0.0.1",
    port=int(sys.argv[2]),
    print=None,
    access_log=None,
    handler_cancellation=True,
)
