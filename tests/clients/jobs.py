"""A Celery application with default settings. As a program, it submits jobs and waits for each result."""

import os

import redis
from celery import Celery

url = f"redis://{os.environ['PROXY_ADDRESS']}/2"
app = Celery("jobs", broker=url, backend=url)
runs = redis.Redis.from_url(url)


@app.task(name="run")
def run(number):
    return runs.hincrby("runs", number)


if __name__ == "__main__":
    for number in range(100_000):
        try:
            times = run.delay(number).get(timeout=10)
            print("ok" if times == 1 else f"wrong: job {number} ran {times} times", flush=True)
        except Exception as error:  # noqa: BLE001 - whatever it raises is the finding
            print(f"error: {type(error).__name__}", flush=True)
