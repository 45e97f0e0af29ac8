"""The gateway: many model servers behind one OpenAI endpoint, which take turns on the GPUs.

Start reading at app.py, which follows one request. It checks the caller (access.py, routes.py) and
finds the model (request.py, catalog.py). forwarder.py then waits for that model to wake, and
connection.py sends the request to its server through proxy/. Each server has a process of its own
that starts it (launcher/). config.py reads the models file, versions.py follows its changes, and
server.py is `ray-ckpt serve`. operations.py has the operator's routes, which the page in ui/ uses.
"""
