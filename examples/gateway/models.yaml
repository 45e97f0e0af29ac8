# yaml-language-server: $schema=models.schema.json
#
# A models file for `ray-ckpt serve`. The line above lets an editor check and complete it.
# Only `models` is required. docs/gateway.md lists every key.

idle_seconds: 300 # An unused model leaves the GPU after this long.
time_slice: 5 # A busy model keeps the GPU this long after its wake, while another waits.
conversation_ram: 8GiB # This much of each model's KV cache lasts through a sleep.
max_wait: 120 # A request that a long request of another model holds up this long gets 503.

access_log: "-" # One line of JSON for each request, on standard output. A path works too.
allowed_origins: [http://localhost:3000] # The web pages that may call the gateway.

models:
  chat:
    sglang: --model-path Qwen/Qwen3-8B # The flags that you would give `sglang serve`.
    aliases: [default]
    preload: true # It is loaded when the gateway starts, and not at its first request.

  code:
    # With a stated share, a first start leaves the other models awake if they fit beside it.
    vllm: Qwen/Qwen2.5-Coder-7B-Instruct --max-model-len 8192 --gpu-memory-utilization 0.4
    # python: /opt/vllm/bin/python # Give this if vLLM has an environment of its own.

  small:
    command: | # Any other server. It gets a private network, so its port cannot clash.
      llama-server --model /models/small.gguf
        --port 8080
    port: 8080
    ready: /health # This path answers 200 once the model is loaded.
    gpu_memory: 6GiB

# `ray-ckpt api-key NAME` makes a key and prints its entry. With `keys`, every caller needs one.
# keys:
#   search-service:
#     sha256: THE-64-DIGITS
#     models: [chat]
#     max_requests: 8
