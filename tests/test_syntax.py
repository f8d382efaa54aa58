import gc
import time
from concurrent.futures import ThreadPoolExecutor

from repromatrix.core import syntax


def test_threads_parse_at_once_while_the_collector_runs_python_code():
    def parse_at_depth(depth):
        return (
            parse_at_depth(depth - 1) if depth else len(syntax.parse("x = f(1, [2])\n" * 500).body)
        )

    def switch_threads(phase, details):
        time.sleep(1e-4)

    gc.callbacks.append(switch_threads)
    try:
        with ThreadPoolExecutor(4) as pool:
            assert list(pool.map(parse_at_depth, range(8))) == [500] * 8
    finally:
        gc.callbacks.remove(switch_threads)
