"""What runs in the processes of a server that we hook, such as SGLang or vLLM."""
