import time


def eventually(probe, seconds=120):
    """The first true result of `probe`."""
    deadline = time.monotonic() + seconds
    while not (result := probe()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.02)
    return result
