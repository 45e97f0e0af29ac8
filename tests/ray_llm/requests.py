"""The requests that both classes get, and the form in which their answers are compared."""

import json
import re
import urllib.error
import urllib.request

from tests.support.servers import PATIENCE

ABANDONED_TOKENS = 1900
CHAT = "/v1/chat/completions"
COMPLETIONS = "/v1/completions"
EMBEDDINGS = "/v1/embeddings"
GREEDY = {"model": "chat", "temperature": 0, "max_tokens": 8}
PLANETS = GREEDY | {"messages": [{"role": "user", "content": "Name three planets."}]}
PROMPT = GREEDY | {"prompt": "Once upon a time"}
CONVERSATION = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": [{"type": "text", "text": "Hello"}]},
    {"role": "assistant", "content": "Hi"},
    {"role": "user", "content": "Goodbye", "name": "someone"},
]

SERVED = {
    "chat": (CHAT, PLANETS),
    "chat with log-probabilities": (CHAT, PLANETS | {"logprobs": True, "top_logprobs": 2}),
    "a conversation": (CHAT, GREEDY | {"messages": CONVERSATION}),
    "chat as a stream": (CHAT, PLANETS | {"stream": True}),
    "usage in a stream": (
        CHAT,
        PLANETS | {"stream": True, "stream_options": {"include_usage": True}},
    ),
    "a completion": (COMPLETIONS, PROMPT),
    "the default length": (COMPLETIONS, {"model": "chat", "prompt": "a", "temperature": 0}),
    "a penalty": (COMPLETIONS, PROMPT | {"repetition_penalty": 1, "max_tokens": 24}),
    "stop words": (COMPLETIONS, PROMPT | {"stop": list("abcd"), "max_tokens": 24}),
    "two prompts": (COMPLETIONS, PROMPT | {"prompt": ["One", "Two"]}),
    "a completion as a stream": (COMPLETIONS, PROMPT | {"stream": True}),
    "embeddings": (EMBEDDINGS, {"model": "embed", "input": ["One", "Two and three"]}),
    "an embedding in base64": (
        EMBEDDINGS,
        {"model": "embed", "input": "One", "encoding_format": "base64"},
    ),
    "the models": ("/v1/models", None),
}
REFUSED = {
    "an unknown model": (CHAT, PLANETS | {"model": "other"}),
    "no messages": (CHAT, GREEDY),
    "a negative temperature": (COMPLETIONS, PROMPT | {"temperature": -1}),
    "too long a prompt": (COMPLETIONS, PROMPT | {"prompt": "a" * 3000}),
    "too long a prompt for a stream": (
        COMPLETIONS,
        PROMPT | {"prompt": "a" * 3000, "stream": True},
    ),
    "too long a text to embed": (EMBEDDINGS, {"model": "embed", "input": "a" * 3000}),
    "an embedding from the chat model": (EMBEDDINGS, {"model": "chat", "input": "One"}),
}
# Whether Ray's class serves these depends on the server and its version.
EITHER = {
    "tokenize": ("/tokenize", {"model": "chat", "prompt": "One"}),
    "detokenize": ("/detokenize", {"model": "chat", "tokens": [5, 6, 7]}),
    "token ids as the prompt": (COMPLETIONS, PROMPT | {"prompt": [5, 6, 7]}),
}


def only_for_vllm(adapter):
    """Ray's SGLang class ignores seeds, formats and adapters. Returns served and refused ones."""
    schema = {"name": "choice", "schema": {"enum": ["yes", "no"]}}
    served = {
        "a seed": (COMPLETIONS, PROMPT | {"temperature": 1, "seed": 7, "n": 2}),
        "a schema": (
            CHAT,
            PLANETS | {"response_format": {"type": "json_schema", "json_schema": schema}},
        ),
        "a choice": (COMPLETIONS, PROMPT | {"structured_outputs": {"choice": ["red", "blue"]}}),
        "a bias": (COMPLETIONS, PROMPT | {"logit_bias": {"5": 100}}),
        "an adapter": (COMPLETIONS, PROMPT | {"model": f"chat:{adapter}"}),
        "an adapter as a stream": (CHAT, PLANETS | {"model": f"chat:{adapter}", "stream": True}),
        "a score": ("/v1/score", {"model": "embed", "text_1": "One", "text_2": ["Two", "Three"]}),
    }
    refused = {
        # This one would crash the scheduler of Ray's SGLang class.
        "an empty prompt": (COMPLETIONS, PROMPT | {"prompt": ""}),
        "an unknown adapter": (COMPLETIONS, PROMPT | {"model": "chat:missing"}),
        "chat with the embedding model": (CHAT, PLANETS | {"model": "embed"}),
    }
    return served, refused


def open_request(url, path, body):
    headers = {"Content-Type": "application/json", "X-Request-Id": "the-request"}
    request = urllib.request.Request(url + path, body and json.dumps(body).encode(), headers)
    try:
        return urllib.request.urlopen(request, timeout=PATIENCE)
    except urllib.error.HTTPError as error:
        return error


def answer(url, path, body):
    """Returns the status and the body, without what differs between two runs of one class."""
    with open_request(url, path, body) as response:
        text = response.read().decode()
    text = re.sub(r'"created": ?\d+', '"created": 0', text)
    text = re.sub(r'"id": ?"(sglang-gen-)?[0-9a-f]{32}"', '"id": "random"', text)
    text = re.sub(r'"system_fingerprint": ?"[^"]*"', '"system_fingerprint": ""', text)
    if not text.startswith("data:"):
        return [response.status, json.loads(text)]
    *events, last = (event.removeprefix("data: ") for event in text.strip().split("\n\n"))
    return [response.status, _joined(map(json.loads, events)), last]


def _joined(chunks):
    """Timing decides how many tokens share a chunk, so only the last one is kept as it is."""
    chunks = list(chunks)
    text = ""
    endings = []
    for choice in (choice for chunk in chunks for choice in chunk["choices"]):
        text += choice.pop("text", "") or choice.get("delta", {}).pop("content", None) or ""
        endings += filter(None, [choice["finish_reason"]])
        choice.get("delta", {}).pop("role", None)
    return {"text": text, "endings": endings, "last": chunks[-1]}
