"""Runs engines and servers as Ray Serve deployments. Start with decorator.py, and then shell.py.

A @checkpointable class runs in an engine, which can be captured because it is not connected to
Ray. The Serve replica is the engine's owner. In place of the user's object it has a `Shell`, which
passes each call on to the engine. In return, services.py uses Ray on the engine's behalf.

server_deployment.py runs SGLang, vLLM or a command as a deployment. gateway.py runs a models file.
llm/ has the server classes for `ray.serve.llm`.
"""
