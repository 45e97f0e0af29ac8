"""small_server.py NAME PORT: an OpenAI-like server whose answers say who gave them.

Like vLLM, it refuses any model name but its own. These variables change it:

GPU_MIB   It holds that much GPU memory, and answers with its digest.
ADAPTERS  The adapters that it starts with. An adapter's answer is its path.
LIKE      `sglang`: it takes any name for its own but BASE:ADAPTER, and loads adapters only
          for the key `its-own-key`.
PULLED    Like Ollama, it has these models, each of which answers with its name.
SAVE_TO   On SIGTERM it appends its answer to this file, after a moment.
STUBBORN  It ignores SIGTERM.
"""

import asyncio
import hashlib
import json
import os
import random
import signal
import sys
import uuid

from aiohttp import WSMsgType, web

NAME, BORN = sys.argv[1], uuid.uuid4().hex
SERVED = f"org/{NAME}-1B"
counts = {"begun": 0, "cancelled": 0}
USAGE = {"usage": {"prompt_tokens": 7, "completion_tokens": 3}}
stored = {}
last_websocket = []  # its last message, and the client's close code and reason
buffers = None
weights = {"text": NAME}
adapters = {name: f"{name} from the start" for name in os.environ.get("ADAPTERS", "").split()}
IS_SGLANG = os.environ.get("LIKE") == "sglang"
PULLED = os.environ.get("PULLED", "").split()
if os.path.exists(f"{NAME}.broken"):
    sys.exit(f"the weights are damaged, says {os.environ.get('DATABASE_URL')}")
if size := os.environ.get("GPU_MIB"):
    from tests.gpu.programs import Buffers

    buffers = Buffers([int(size) << 20])


def own_text():
    return buffers.digest() if buffers else weights["text"]


def text_for(model):
    adapter = model.partition(":")[2] if IS_SGLANG else model
    if adapter in adapters:
        return adapters[adapter]
    if model in PULLED:
        return model
    if model == SERVED or (IS_SGLANG and not adapter):
        return own_text()
    raise web.HTTPNotFound(text=f"{model} is not {SERVED}")


async def models(request):
    cards = [
        {"id": SERVED, "owned_by": os.environ.get("LIKE"), "root": SERVED, "max_model_len": 99}
    ]
    cards += [{"id": name, "parent": SERVED} for name in adapters]
    pulled = [{"id": name, "owned_by": "library"} for name in PULLED]
    return web.json_response({"data": pulled or cards})


def check_key(request):
    if IS_SGLANG and request.headers.get("Authorization") != "Bearer its-own-key":
        raise web.HTTPForbidden()


async def load_adapter(request):
    check_key(request)
    asked = await request.json()
    if asked["lora_name"] in adapters or os.path.exists(f"{asked['lora_path']}.broken"):
        raise web.HTTPBadRequest()
    adapters[asked["lora_name"]] = asked["lora_path"]
    return web.json_response({})


async def unload_adapter(request):
    check_key(request)
    if adapters.pop((await request.json())["lora_name"], None) is None:
        raise web.HTTPNotFound()
    return web.json_response({})


async def update_weights(request):
    asked = await request.json()
    if "model_path" not in asked:
        raise web.HTTPBadRequest()
    weights["text"] = asked["model_path"]
    if buffers:
        buffers.scribble()
    await asyncio.sleep(asked.get("pause", 0))
    return web.json_response({})


async def save(app):
    await asyncio.sleep(0.3)
    with open(os.environ["SAVE_TO"], "a") as file:
        print(own_text(), file=file)


async def complete(request):
    asked = await request.json()
    answer = {"id": BORN, "model": SERVED, "prompt": asked.get("prompt")}
    answer["choices"] = [{"text": text_for(asked["model"])}]
    counts["begun"] += 1
    try:
        if not asked.get("stream"):
            await asyncio.sleep(asked.get("pause", 0))
            return web.json_response(answer | USAGE)
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        event = f"data: {json.dumps(answer)}\n\n".encode()
        for _ in range(asked["max_tokens"]):
            await response.write(event)
            await asyncio.sleep(asked.get("pause", 0))
        if "stream_options" in asked:
            await response.write(f"data: {json.dumps({'choices': [], **USAGE})}\n\n".encode())
        await response.write_eof(b"data: [DONE]\n\n")
        return response
    except (asyncio.CancelledError, ConnectionError):
        counts["cancelled"] += 1
        raise


async def chat(request):
    """Repeats the last message, a word at a time, and prints it too."""
    asked = await request.json()
    text = f"{text_for(asked['model'])} says {asked['messages'][-1]['content']}"
    print(text, flush=True)
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
    await response.prepare(request)
    for word in text.split():
        event = {"model": SERVED, "choices": [{"delta": {"content": f"{word} "}}]}
        await response.write(f"data: {json.dumps(event)}\n\n".encode())
    await response.write_eof(b"data: [DONE]\n\n")
    return response


async def tokenize(request):
    return web.json_response({"by": text_for((await request.json())["model"])})


async def create_response(request):
    text = text_for((await request.json())["model"])
    made = {"output": [{"id": "msg_1", "text": text}], "id": f"resp_{uuid.uuid4().hex}"}
    stored[made["id"]] = made | {"model": SERVED}
    return web.json_response(stored[made["id"]])


async def get_response(request):
    found = stored.get(request.match_info["id"])
    return web.json_response(found, status=200 if found else 404)


async def report(request):
    return web.Response(text=f"{NAME} itself", headers={"Access-Control-Allow-Origin": "*"})


async def heartbeats(request):
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
    await response.prepare(request)
    while True:
        await response.write(b": still here\n\n")
        await asyncio.sleep(0.05)


async def fail_and_hang_up(request):
    """As uvicorn does when a handler raises: it answers 500, and then closes without notice."""
    request.transport.write(b"HTTP/1.1 500 Failed\r\nContent-Length: 0\r\n\r\n")
    await asyncio.sleep(0.2)
    request.transport.close()
    return web.Response()


async def transcribe(request):
    counts["begun"] += 1
    form = await request.post()
    text_for(form["model"])
    digest = hashlib.sha1(form["file"].file.read()).hexdigest() if "file" in form else ""
    return web.json_response({"text": f"{NAME} {form.get('prompt')} {digest}"})


async def state(request):
    asked = {"target": request.raw_path, "key": request.headers.get("Authorization")}
    asked["body"] = hashlib.sha1(await request.read()).hexdigest()
    asked["headers"] = {name.lower(): value for name, value in request.headers.items()}
    own = {"name": NAME, "born": BORN, "env": {**os.environ}, "random": random.random()}
    headers = [
        ("Set-Cookie", "a=1"),
        ("Set-Cookie", "b=2"),
        ("Connection", "X-Hop"),
        ("X-Hop", "1"),
    ]
    seen = {**own, **counts, **asked, "websocket": last_websocket}
    return web.json_response(seen, headers=headers)


async def mirror(request):
    counts["begun"] += 1
    try:
        return web.Response(body=await request.read())
    except (asyncio.CancelledError, ConnectionError):
        counts["cancelled"] += 1
        raise


async def refuse(request):
    status = int(request.query["status"])
    return web.Response(status=status, text="refused", headers={"Location": "/v1/realtime"})


async def break_connection(request):
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
    if (await request.json()).get("stream"):
        await response.prepare(request)
        await response.write(b"data: {}\n\n")
    else:
        request.transport.write(b"hunter2, which is not HTTP\r\n\r\n")
    request.transport.close()
    return response


async def echo(request):
    """A WebSocket that returns each message, but for the commands `close` and `break`."""
    websocket = web.WebSocketResponse(protocols=["chat"])
    await websocket.prepare(request)
    while (message := await websocket.receive()).type in (WSMsgType.TEXT, WSMsgType.BINARY):
        last_websocket[:] = [message.data if message.type is WSMsgType.TEXT else None]
        if message.data == "close":
            await websocket.close(code=4321, message=b"enough")
        elif message.data == "break":
            request.transport.close()
        elif message.data != "last words":
            send = websocket.send_str if message.type is WSMsgType.TEXT else websocket.send_bytes
            await send(message.data)
    if message.type is WSMsgType.CLOSE:
        last_websocket.extend([message.data, message.extra])
    return websocket


async def crash(request):
    os._exit(7)


app = web.Application(client_max_size=1 << 30)
app.router.add_get("/v1/models", models)
app.router.add_post("/v1/completions", complete)
app.router.add_post("/v1/chat/completions", chat)
app.router.add_post("/tokenize", tokenize)
app.router.add_post("/v1/responses", create_response)
app.router.add_get("/v1/responses/{id}", get_response)
app.router.add_get("/{it:health|metrics}", report)
app.router.add_get("/events", heartbeats)
app.router.add_post("/state/fail", fail_and_hang_up)
app.router.add_post("/v1/audio/transcriptions", transcribe)
app.router.add_get("/v1/realtime", echo)
app.router.add_get("/control", echo)
app.router.add_post("/state/mirror", mirror)
app.router.add_get("/state/refuse", refuse)
app.router.add_post("/state/break", break_connection)
app.router.add_route("*", "/state{rest:.*}", state)
app.router.add_post("/crash", crash)
app.router.add_post("/update_weights_from_disk", update_weights)
prefix = "" if IS_SGLANG else "/v1"
app.router.add_post(f"{prefix}/load_lora_adapter", load_adapter)
app.router.add_post(f"{prefix}/unload_lora_adapter", unload_adapter)
if "SAVE_TO" in os.environ:
    app.on_shutdown.append(save)
if "STUBBORN" in os.environ:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
web.run_app(
    app,
    host="127.0.0.1",
    port=int(sys.argv[2]),
    print=None,
    access_log=None,
    handler_cancellation=True,
    handle_signals="STUBBORN" not in os.environ,
)
