"""Runs more models than fit at once, by deciding which are awake, sleeping or stopped.

Start reading at engines.py, which has the public `Pool`. policy.py decides where each model should
be, and scheduler.py carries that out. The gateway uses the same scheduler for servers.
outcomes.py says what follows a move that has ended. spread.py chooses among several pools, for the
gateway under Ray Serve.

Words that these modules use, beside those in docs/glossary.md:

member   One run of a model, from its start to its stop: an Engine or a server.
recipe   What is needed to make a new member for a model.
lease    One request's use of a model, which keeps the model awake.
move     One model's change of state, such as from awake to standby.
victim   An awake model that must leave the GPU to make room for another.
drain    To make a model's new requests wait while its running ones finish.
"""
