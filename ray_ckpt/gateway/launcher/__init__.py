"""The process that owns one of the gateway's servers, in that server's Python environment.

Start reading at main.py. The gateway's end of the connection is ../launcher_client.py.
"""
