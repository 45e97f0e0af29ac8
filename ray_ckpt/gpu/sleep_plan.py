"""What an engine gives up when it goes to sleep."""

import msgspec


class SleepPlan(msgspec.Struct, frozen=True, kw_only=True):
    """Every sleep gives up the memory of the allocator library. The fields say what else goes."""

    # The CUDA contexts, and with them the memory from other allocators. The driver's checkpoint
    # moves these to RAM, which makes both the sleep and the wake slower.
    gives_up_context: bool
    # Whether the engine will sleep again and again. If it has no snapshot, what this sleep saves is
    # then compressed and stays in RAM after the wake, so that later sleeps copy only what differs.
    repeats: bool = False

    def goes_beyond(self, other: "SleepPlan") -> bool:
        """Whether this plan gives up something that `other` keeps."""
        return self.gives_up_context and not other.gives_up_context

    def keeping_context(self) -> "SleepPlan":
        return msgspec.structs.replace(self, gives_up_context=False)


STANDBY = SleepPlan(gives_up_context=False)
ASLEEP = SleepPlan(gives_up_context=True)
