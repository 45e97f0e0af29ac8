# The models of gateway_serve.yaml. `ray-ckpt serve` takes the same file, without Ray.
# With several nodes, add a `store` that all of them reach, so that each model is captured once.
models:
  chat:
    sglang: --model-path Qwen/Qwen3-8B
    aliases: [default]
  code:
    sglang: --model-path Qwen/Qwen2.5-Coder-7B-Instruct
  math:
    sglang: --model-path Qwen/Qwen2.5-Math-7B-Instruct
