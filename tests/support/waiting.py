import time


def eventually(probe, seconds=120):
    """The first true result of `probe`. It slows down, to leave the cores to what it waits for."""
    began = time.monotonic()
    while not (result := probe()):
        waited = time.monotonic() - began
        assert waited < seconds, "the condition never held"
        time.sleep(min(0.02 + waited / 5, 0.5))
    return result
