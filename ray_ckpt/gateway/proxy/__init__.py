"""The HTTP proxy of the gateway, and of the Ray Serve deployments that run vLLM or SGLang.

`ClientSide` reads one request or WebSocket from an ASGI server, and writes the response to it.
`ServerSide` sends the request to an inference server, and turns the response into ASGI messages.
The caller joins the two, and may choose the server or change the request in between.
"""
