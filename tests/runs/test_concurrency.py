import asyncio
import multiprocessing.pool
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from budget_otel import Budget, BudgetExceeded, current_run, traced_budget
from tests.support import admitted, attempt, script, tool


@pytest.fixture
def eager_switching():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    yield
    sys.setswitchinterval(interval)


def test_a_thousand_overlapping_runs_each_keep_their_count():
    search, budget = tool(), Budget("q", tool_calls=3)

    @budget.run()
    async def agent():
        for _ in range(5):
            attempt(search)
            await asyncio.sleep(0)

    async def main():
        await asyncio.gather(*(agent() for _ in range(1000)))

    asyncio.run(main())
    assert len(search.calls) == 3000


@pytest.mark.parametrize("round", range(5))
def test_threads_of_a_plain_pool_share_the_limit_exactly(eager_switching, round):
    search, barrier = tool(), threading.Barrier(32)

    def work(_):
        barrier.wait()
        return admitted(search, 10)

    with ThreadPoolExecutor(32) as pool, Budget("q", tool_calls=50).run() as run:
        assert sum(pool.map(work, range(32))) == 50
    assert len(search.calls) == run.used.tool_calls == 50


def test_calls_made_at_once_are_admitted_up_to_the_limit():
    @traced_budget
    async def fetch():
        await asyncio.sleep(0.01)

    @Budget("q", tool_calls=6).run()
    async def main():
        return await asyncio.gather(*(fetch() for _ in range(8)), return_exceptions=True)

    results = asyncio.run(main())
    assert (results.count(None), sum(isinstance(each, BudgetExceeded) for each in results)) == (6, 2)


def in_thread(work):
    thread = threading.Thread(target=work)
    thread.start()
    thread.join()


def in_thread_subclass(work):
    thread = type("Worker", (threading.Thread,), {"run": lambda _: work()})()
    thread.start()
    thread.join()


def in_executor(work):
    async def main():
        await asyncio.get_running_loop().run_in_executor(None, work)

    asyncio.run(main())


@pytest.mark.parametrize("spawn", [in_thread, in_thread_subclass, in_executor])
def test_a_run_follows_its_work(spawn):
    search = tool()
    with Budget("q", tool_calls=1).run():
        spawn(lambda: admitted(search, 3))
    assert len(search.calls) == 1


@pytest.mark.parametrize("make", [ThreadPoolExecutor, multiprocessing.pool.ThreadPool])
def test_a_pool_serves_each_run_under_that_run(make):
    with Budget("first").run():
        pool = make(1)
        list(pool.map(str, [1]))
    with pool:
        with Budget("second").run() as second:
            assert list(pool.map(lambda _: current_run(), [1])) == [second]
        assert list(pool.map(lambda _: current_run(), [1])) == [None]


def test_work_that_outlives_its_run_still_answers_to_it_but_a_new_run_is_a_root():
    search, go, results = tool(), threading.Event(), []

    def worker():
        go.wait()
        results.append(admitted(search, 3))
        with Budget("job", tool_calls=2).run():
            results.append(admitted(search, 3))

    with Budget("request", tool_calls=1).run() as request:
        thread = threading.Thread(target=worker)
        thread.start()
    go.set()
    thread.join()
    assert (results, request.used.tool_calls) == ([1, 2], 1)


def test_a_run_under_a_closed_run_stays_inside_one_that_is_open():
    search, go = tool(), threading.Event()

    def worker():
        go.wait()
        with Budget("job").run():
            admitted(search, 3)

    with Budget("outer", tool_calls=1).run():
        with Budget("step").run():
            thread = threading.Thread(target=worker)
            thread.start()
        go.set()
        thread.join()
    assert len(search.calls) == 1


def test_a_cancelled_call_stays_charged(seen):
    slow = traced_budget(name="slow")(asyncio.sleep)

    async def main():
        async with Budget("q").run() as run:
            task = asyncio.create_task(slow(30))
            await asyncio.sleep(0)
            task.cancel()
            await asyncio.wait([task])
        return run

    assert asyncio.run(main()).used.tool_calls == 1
    assert seen.spans("execute_tool")[0].attributes["error.type"] == "CancelledError"


def test_a_forked_child_cannot_spend_a_copy_of_the_allowance():
    printed = script("""
        import os
        from budget_otel import Budget, traced_budget
        search = traced_budget(lambda: "ran")

        def in_child(work):
            if not os.fork():
                try:
                    print(work(), flush=True)
                except RuntimeError as error:
                    print(error, flush=True)
                os._exit(0)
            os.wait()

        with Budget("q", tool_calls=1).run():
            in_child(search)
        in_child(Budget("own", tool_calls=1).run()(search))
    """)
    inherited, own = printed.splitlines()
    assert "opened in another process" in inherited
    assert own == "ran"


def test_a_futures_callback_belongs_to_the_run_that_added_it():
    runs, found = [], []
    with ThreadPoolExecutor(1) as pool:
        for _ in range(2):
            go = threading.Event()
            with Budget("q").run() as run:
                runs.append(run)
                pool.submit(go.wait).add_done_callback(lambda _: found.append(current_run()))
            go.set()
    assert found == runs


def test_threads_that_cross_the_warning_together_get_no_error(eager_switching, seen):
    search = tool()
    with ThreadPoolExecutor(8) as pool:
        for _ in range(100):
            with Budget("q", tool_calls=40).run():
                assert sum(pool.map(lambda _: admitted(search, 8), range(8))) == 40
    assert len(seen.events("budget.warning")) == 100
