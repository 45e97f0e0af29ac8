"""The code that runs in the processes of both SGLang and vLLM. Start reading at frontend.py."""
