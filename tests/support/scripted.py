"""An engine whose initialisation is a piece of source, so that a test reads top to bottom."""

import os
import textwrap

from ray_ckpt import Engine


class Scripted:
    def __init__(self, source):
        self.names = {"os": os, "token": os.urandom(8).hex()}
        exec(textwrap.dedent(source), self.names)

    def get(self, expression):
        return eval(expression, self.names)

    def canary(self):
        return self._hook("canary")

    def before_snapshot(self):
        self._hook("before_snapshot")

    def after_restore(self):
        self._hook("after_restore")

    def _hook(self, name):
        return self.names[name]() if name in self.names else None


class Script:
    """Starts engines from one source. Only the captured process's token passes for a restore."""

    def __init__(self, source, **options):
        self.source, self.options, self.token = source, options, None

    def start(self, **options):
        return Engine.start(Scripted, (self.source,), **self.options | options)

    def captured(self, **options):
        engine = self.start(**options)
        if engine.info.origin != "captured":
            engine.close()
            raise AssertionError(f"not captured: {engine.info}")
        self.token = engine.call("get", "token")
        return engine

    def restored(self, **options):
        engine = self.start(mode="require", **options)
        assert (engine.info.origin, engine.call("get", "token")) == ("restored", self.token)
        return engine

    def capture(self, expression="None", **options):
        with self.captured(**options) as engine:
            return engine.call("get", expression)

    def restore(self, expression="None", **options):
        with self.restored(**options) as engine:
            return engine.call("get", expression)

    def miss(self, expression="None", **options):
        """Why there was no restore, and the value in the engine that was captured instead."""
        with self.captured(**options) as engine:
            return engine.info.reason, engine.call("get", expression)
