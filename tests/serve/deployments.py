"""Ordinary deployments that between them use all of Serve. They know nothing of ray-ckpt."""

import asyncio
import contextlib
import logging
import os
import threading
from pathlib import Path

import fastapi
import grpc
import pydantic
import ray
from ray import serve
from ray.serve import metrics
from ray.serve.generated.serve_pb2 import UserDefinedResponse
from starlette.background import BackgroundTask
from starlette.responses import FileResponse, Response, StreamingResponse

logger = logging.getLogger("ray.serve")


class Refusal(Exception):
    pass


class Diary:
    """Lets a test see what happened inside a replica."""

    def note(self, event):
        self.__dict__.setdefault("events", []).append(event)

    def saw(self, event):
        return event in self.__dict__.get("events", ())

    async def hang(self, name):
        self.note(f"{name} began")
        try:
            await asyncio.Event().wait()
        except asyncio.CancelledError:
            self.note(f"{name} cancelled")
            raise

    def whoami(self):
        context = serve.get_replica_context()
        return {
            "token": self.token,
            "app": context.app_name,
            "deployment": context.deployment,
            "replica": context.replica_id.unique_id,
            "is servable": context.servable_object is self,
        }


class Downstream(Diary):
    def __call__(self, *values):
        return serve.get_replica_context().app_name, values

    def count(self, limit):
        yield from range(limit)

    def refuse(self):
        raise Refusal("downstream")

    def request_id(self):
        return serve.context._get_serve_request_context().request_id


class Core(Diary):
    async def __init__(self, handles, folder):
        await asyncio.sleep(0)
        self.token, self.folder = os.urandom(8).hex(), folder
        self.downstream = handles["nested"][0]
        self.counting = self.downstream.options(stream=True).count
        self.by_name = serve.get_deployment_handle("Downstream")
        self.configs, self.sick = [], False
        self.barrier = threading.Barrier(4, timeout=60)
        self.ticks = 0
        self.ticker = asyncio.get_running_loop().create_task(self.tick())
        self.counter = metrics.Counter("core_events", tag_keys=("kind",))
        self.level = metrics.Gauge("core_level")
        metrics.Counter("core_loads").inc()

    async def tick(self):
        while True:
            await asyncio.sleep(0.2)
            self.ticks += 1

    def reconfigure(self, config, rank):
        self.configs.append((config, rank.rank))

    def check_health(self):
        self.note("health checked")
        if self.sick:
            raise RuntimeError("sick")

    def record_replica_metadata(self):
        self.note("metadata")
        return {"zone": "a"}

    def record_routing_stats(self):
        self.note("routing stats")
        return {"load": 1}

    async def record_autoscaling_stats(self):
        self.note("autoscaling stats")
        return {"load": 1}

    async def __del__(self):
        Path(self.folder, serve.get_replica_context().replica_tag).write_text("ended")

    def get(self, name):
        return getattr(self, name)

    def fall_sick(self):
        self.sick = True

    def echo(self, *args, **kwargs):
        return args, kwargs

    @staticmethod
    def static():
        return "static"

    def meet(self):
        return self.barrier.wait()

    def refuse(self):
        raise Refusal("not today")

    def count(self, limit):
        yield from range(limit)

    async def acount(self, limit):
        for number in range(limit):
            yield number
        raise Refusal("no more")

    async def drip(self):
        yield "first"
        await self.hang("drip")

    def local_class(self):
        class Local:
            value = 5

        return Local()

    @serve.batch(max_batch_size=4, batch_wait_timeout_s=60)
    async def batched(self, numbers):
        return [(number * 2, len(numbers)) for number in numbers]

    @serve.batch(max_batch_size=2, batch_wait_timeout_s=60)
    async def _batched_stream(self, words):
        for step in range(2):
            yield [f"{word}{step}" for word in words]

    async def batched_stream(self, word):
        async for item in self._batched_stream(word):
            yield item

    @serve.multiplexed(max_num_models_per_replica=2)
    async def load(self, model_id):
        return f"{model_id}:{os.urandom(4).hex()}"

    async def multiplexed(self):
        return await self.load(serve.get_multiplexed_model_id())

    async def compose(self):
        first = self.downstream.remote(1)
        return {
            "chained": await self.downstream.remote(first, 2),
            "again": await first,
            "stream": [item async for item in self.counting.remote(100)],
            "by name": await self.by_name.remote(),
            "handle app": self.downstream.app_name,
            "same request": await self.downstream.request_id.remote()
            == serve.context._get_serve_request_context().request_id,
        }

    def compose_sync(self):
        return self.downstream.remote(1).result(), list(self.counting.remote(3))

    async def compose_error(self):
        try:
            await self.downstream.refuse.remote()
        except Refusal:
            self.note("caught downstream")
            raise

    async def compose_hang(self):
        await self.downstream.hang.remote("child")

    def compose_timeout(self):
        response = self.downstream.hang.remote("slow child")
        try:
            response.result(timeout_s=1)
        except TimeoutError:
            response.cancel()
            return "timed out"

    async def compose_broadcast(self):
        return await self.downstream.broadcast("__call__", 7).results_async()

    async def call_handle(self, handle):
        return await handle.remote()

    async def call_app(self, name):
        return await serve.get_app_handle(name).static.remote()

    def give_handle(self):
        return self.downstream

    def runtime(self):
        return ray.get_runtime_context().get_node_id(), ray.get_gpu_ids()

    def use_ray(self):
        return ray.get(ray.put(1))

    def set_level(self):
        self.level.set(42)

    def report(self, text):
        logger.info("user says %s", text)
        logger.debug("user whispers %s", text)
        print(f"user prints {text}")
        self.counter.inc(3, tags={"kind": text})

    async def __call__(self, request):
        if not hasattr(request, "url"):
            return request
        kind = request.query_params["kind"]
        if kind == "json":
            return {"body": await request.json(), "header": request.headers["x-test"]}
        if kind == "size":
            return sum([len(chunk) async for chunk in request.stream()])
        if kind == "response":
            task = BackgroundTask(self.note, "background")
            return Response(b"made", 201, {"x-made": "yes"}, background=task)
        if kind == "file":
            return FileResponse(__file__)
        if kind == "stream":
            return StreamingResponse(self.dribble())
        if kind == "hang":
            await self.hang("request")
        if kind == "fail":
            raise Refusal("http")
        return {"text": "text", "none": None}[kind]

    async def dribble(self):
        yield "first\n"
        await self.hang("response")

    def Method1(self, message, grpc_context):
        grpc_context.set_trailing_metadata([("seen", message.name)])
        return UserDefinedResponse(greeting=f"hello {message.name}", num_x2=message.num * 2)

    async def Method2(self, message, grpc_context):
        grpc_context.set_code(grpc.StatusCode.NOT_FOUND)
        grpc_context.set_details("no such thing")
        raise Refusal("grpc")

    def Streaming(self, message):
        for number in range(message.num):
            yield UserDefinedResponse(num_x2=number * 2)

    async def ClientStreaming(self, messages):
        return UserDefinedResponse(num_x2=sum([message.num async for message in messages]))

    async def BidiStreaming(self, messages):
        async for message in messages:
            yield UserDefinedResponse(greeting=message.name)


def web_class():
    """Made in a function, so that it is pickled by value as a script's class is."""

    @contextlib.asynccontextmanager
    async def lifespan(app):
        app.state.started = "by lifespan"
        yield
        context = serve.get_replica_context()
        Path(context.servable_object.folder, context.replica_tag).write_text("lifespan ended")

    app = fastapi.FastAPI(lifespan=lifespan, title="Web")

    @app.middleware("http")
    async def stamp(request, call_next):
        response = await call_next(request)
        response.headers["x-stamp"] = "middleware"
        return response

    def user(x_user: str = fastapi.Header("nobody")):
        return x_user

    class Item(pydantic.BaseModel):
        name: str
        count: int

    class Reply:
        pass

    @serve.ingress(app)
    class Web(Diary):
        def __init__(self, folder):
            self.token, self.folder = os.urandom(8).hex(), folder

        @app.post("/items/{shelf}")
        def add(self, shelf: int, item: Item, who: str = fastapi.Depends(user)):
            if item.count < 0:
                raise fastapi.HTTPException(409, "negative")
            return {"shelf": shelf, "item": item, "who": who}

        @app.get("/state")
        async def state(self, request: fastapi.Request):
            return request.app.state.started

        @app.get("/route/{n}")
        async def route(self, n: int):
            return serve.context._get_serve_request_context().route

        @app.get("/crash")
        def crash(self):
            raise Refusal("crash")

        @app.websocket("/chat")
        async def chat(self, socket: fastapi.WebSocket):
            await socket.accept()
            try:
                while True:
                    await socket.send_text((await socket.receive_text()).upper())
            except fastapi.WebSocketDisconnect as end:
                self.note(f"closed {end.code}")

        def answer(self, question):
            return isinstance(question, Reply), Reply()

    return Web, Reply
