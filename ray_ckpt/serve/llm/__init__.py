"""The classes for `server_cls` in an LLMConfig of `ray.serve.llm`. Start with replica.py.

vllm.py and sglang.py each subclass Ray's own class, whose code still handles every request. Only
the engine is replaced: where Ray's class would start one, the replica restores the launcher's
server, and gives Ray's code objects that pass its calls on to that server.
"""

import os
import sys

# Python runs this file before the modules below import vLLM or SGLang. See environment.py.
VARIABLES_AT_FIRST = dict(os.environ)
PATH_AT_FIRST = list(sys.path)
