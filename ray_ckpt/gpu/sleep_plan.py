"""What an engine gives up when it goes to sleep."""

import msgspec

CONVERSATION_RAM = 8 << 30
EVERYTHING = 1 << 62  # a value for `keeps`


class SleepPlan(msgspec.Struct, frozen=True, kw_only=True):
    # How many bytes of the allocator library's memory may stay. An engine that keeps any is
    # "resident". The unused part of a KV cache goes first, then the weights, and then the rest of
    # the cache.
    keeps: int = 0
    # Whether the CUDA contexts go too, and with them the memory from other allocators. The driver's
    # checkpoint moves these to RAM, which makes both the sleep and the wake slower.
    gives_up_context: bool = False
    # Whether the engine will sleep again and again. If it has no snapshot, what this sleep saves is
    # then compressed and stays in RAM after the wake, so that later sleeps copy only what differs.
    repeats: bool = False

    # The remaining fields are for SGLang and vLLM.
    # Whether the unused part of the KV cache gets memory when it is needed, and not at the wake.
    has_lazy_cache: bool = False
    conversation_ram: int = CONVERSATION_RAM  # how many bytes of the KV cache are kept at most
    pauses_generation: bool = False  # whether running requests are paused, and need not finish

    def goes_beyond(self, other: "SleepPlan") -> bool:
        """Whether this plan gives up something that `other` keeps."""
        return self.keeps < other.keeps or (self.gives_up_context and not other.gives_up_context)

    def keeping_context(self) -> "SleepPlan":
        return msgspec.structs.replace(self, gives_up_context=False)


STANDBY = SleepPlan()
ASLEEP = SleepPlan(gives_up_context=True)
