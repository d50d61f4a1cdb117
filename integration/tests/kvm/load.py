"""Sleeps and spins at random, so that the scheduler keeps moving other threads between CPUs."""

import random
import time

print("loading", flush=True)
while True:
    time.sleep(random.uniform(0, 0.002))
    end: float = time.perf_counter() + random.uniform(0, 0.001)
    while time.perf_counter() < end:
        pass
