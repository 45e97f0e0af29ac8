"""Classifies a request to a server by its effect, which decides who may send it.

Clients may call only the routes that are listed. Any other route may change the server.
"""

import functools
import re
from typing import Annotated, Literal
from urllib.parse import unquote

import msgspec

from ray_ckpt.fields import Setting, Text

# "maintenance" needs an administrator, and leaves the server's answers as they were.
Effect = Literal["inference", "maintenance", "load_adapter", "unload_adapter", "change"]

# The inference routes of OpenAI, Anthropic, Cohere, vLLM, SGLang, llama-server, Ollama, TGI, TEI
# and KServe.
_INFERENCE_POSTS = """
    /v1/chat/completions /v1/chat/completions/batch /v1/completions /v1/embeddings
    /v1/responses /v1/responses/input_tokens /v1/responses/compact /v1/responses/*/cancel
    /v1/messages /v1/messages/count_tokens /v1/moderations /v1/decisions /v1/systemone
    /v1/audio/transcriptions /v1/audio/translations /v1/audio/speech /v1/videos
    /v1/images/generations /v1/images/edits /v1/images/variations
    /v1/rerank /v1/reranking /v1/score /v1/classify /v1/tokenize /v1/detokenize
    /v1/chat/completions/render /v1/completions/render /v1/messages/render /v1/responses/render
    /v1/chat/completions/derender /v1/completions/derender /inference/v1/generate
    /v2/rerank /v2/embed /cohere/v2/chat /v2/models/*/infer /v2/models/*/generate
    /generate /generate_stream /completion /completions /chat/completions /infill /inference
    /encode /embed /embed_all /embed_sparse /embedding /embeddings /pooling /similarity
    /classify /score /generative_scoring /rerank /reranking /predict /invocations
    /tokenize /detokenize /decode /apply-template /parse_function_call /separate_reasoning
    /api/generate /api/chat /api/embed /api/embeddings /api/show
"""
_INFERENCE_GETS = """
    /v1/models /v1/models/** /v1/responses/* /v1/responses/*/input_items /v1/audio/voices
    /v1/videos/* /v1/videos/*/content /v1/loads /v1/health /health /health_generate /ready /ping
    /healthz /livez /readyz /version /metrics /load /model_info /get_model_info /tokenizer_info
    /props /info /api/tags /api/ps /api/version
"""
_MAINTENANCE_POSTS = """
    /flush_cache /reset_prefix_cache /reset_mm_cache /reset_encoder_cache
    /start_profile /stop_profile /configure_logging /freeze_gc /get_weights_by_name
    /abort_request /abort_requests /pause /resume /pause_generation /continue_generation
"""
_INFERENCE = (
    *(f"POST {path}" for path in _INFERENCE_POSTS.split()),
    *(f"GET {path}" for path in _INFERENCE_GETS.split()),
    *(f"PUT {path}" for path in ("/generate", "/encode", "/classify", "/v1/rerank")),
    "DELETE /v1/responses/*",
)
HEALTH_CHECKS = {
    *("/health", "/health_generate", "/v1/health", "/healthz", "/livez", "/readyz"),
    *("/ready", "/ping"),
}
_MONITORING = {*HEALTH_CHECKS, "/metrics", "/load", "/v1/loads", "/api/ps"}
# This route only runs inference, but an open WebSocket can keep every other model off the GPU. So
# clients may open it only if `client_routes` says so.
_MAINTENANCE_WEBSOCKETS = ("WEBSOCKET /v1/realtime",)
_OTHER_POSTS: dict[str, Effect] = {
    **dict.fromkeys(_MAINTENANCE_POSTS.split(), "maintenance"),
    "/v1/load_lora_adapter": "load_adapter",  # vLLM
    "/v1/unload_lora_adapter": "unload_adapter",
    "/load_lora_adapter": "load_adapter",  # SGLang
    "/unload_lora_adapter": "unload_adapter",
}
_CHANGES_WEIGHTS = re.compile(
    r"update_weight|weight_update|collective_rpc|[_/]lora|^/adapters|^/api/(pull|create|copy)"
)

_PATTERN = re.compile(r"([A-Z]+ )?/[!-~]*")
# A server may decode such a path again, cut it short or resolve it, and so reach another route.
_AMBIGUOUS = re.compile(r"[%\\;?#\x00-\x1f\x7f]|//|/[. ]+(/|$)")
_ANY_HTTP_METHOD = "(?!WEBSOCKET )[A-Z]+"
_WILDCARDS = {"**": ".*", "*": "[^/]+"}


class Routing(msgspec.Struct, frozen=True, kw_only=True):
    """How requests reach one model's server. A reload that changes only this restarts nothing."""

    adapters: tuple[str, ...] = ()
    # The server's own name for the model, if the server has several.
    served_name: Annotated[Text | None, Setting("one name")] = None
    # More routes that clients may call, because they do not change the server.
    client_routes: Annotated[tuple[Text, ...], Setting("a route, or a list of routes")] = ()


def effect_of(method: str, path: str, client_routes: tuple[str, ...]) -> Effect:
    """`path` is not decoded. `client_routes` are the model's patterns from the models file."""
    method = "GET" if method == "HEAD" else method
    if _matches(_INFERENCE, method, path):
        return "inference"
    if method == "POST" and path in _OTHER_POSTS:
        return _OTHER_POSTS[path]
    # No pattern in `client_routes`, however wide, opens a route that is known to change weights.
    if _matches(client_routes, method, path) and not _CHANGES_WEIGHTS.search(unquote(path)):
        return "inference"
    if method in ("GET", "OPTIONS") or _matches(_MAINTENANCE_WEBSOCKETS, method, path):
        return "maintenance"
    return "change"


def is_inference(method: str, path: str) -> bool:
    return _matches(_INFERENCE, method, path)


def is_monitoring(method: str, path: str) -> bool:
    """Whether the request only asks how the server is, as Prometheus and probes do all day."""
    return method in ("GET", "HEAD") and path.rstrip("/") in _MONITORING


def is_pattern(text: str) -> bool:
    """Whether `text` may be in `client_routes`, as `/speak` and `POST /voices/*` may.

    `*` matches one segment of the path, and `**` any number. A pattern without a method matches
    every HTTP method. Only a pattern with the method WEBSOCKET matches a WebSocket.
    """
    return bool(_PATTERN.fullmatch(text))


def _matches(patterns: tuple[str, ...], method: str, path: str) -> bool:
    """Servers differ in whether they decode a path before routing, so both forms must match."""
    decoded = unquote(path)
    if _AMBIGUOUS.search(decoded):
        return False
    routes = _compiled(patterns)
    return all(routes.fullmatch(f"{method} {form}") for form in {path, decoded})


@functools.lru_cache(maxsize=1024)
def _compiled(patterns: tuple[str, ...]) -> re.Pattern[str]:
    choices = []
    for pattern in patterns:
        method, _, path = pattern.rpartition(" ")
        parts = re.split(r"(\*\*?)", path)
        expression = "".join(_WILDCARDS.get(part) or re.escape(part) for part in parts)
        choices.append(f"{method or _ANY_HTTP_METHOD} {expression}/?")
    return re.compile("|".join(choices))
