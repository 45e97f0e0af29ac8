import asyncio
import threading

from ray_ckpt.workloads.server.inside.gate import Gate


def test_a_closed_gate_holds_new_work_and_counts_work_whose_caller_has_gone():
    async def scenario():
        gate, began, may_end = Gate(), asyncio.Event(), threading.Event()

        async def work():
            began.set()
            return await asyncio.to_thread(may_end.wait, 60)

        caller = asyncio.create_task(gate.run(work))
        await began.wait()
        caller.cancel()
        assert await gate.close(0.05) == 1

        began.clear()
        later = asyncio.create_task(gate.run(work))
        may_end.set()
        assert await gate.close(60) == 0 and not began.is_set()
        await gate.open()
        assert await later

    asyncio.run(scenario())
