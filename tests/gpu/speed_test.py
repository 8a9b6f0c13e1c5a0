"""Prints what a watch adds to GPT-2 small. It asserts no time; the goal is 2%."""

import statistics
import time

import pytest
import torch

import summaryd
from support.gpt2 import Job
from support.training import incidents


@pytest.mark.parametrize("how", ["eager", "compiled"])
def test_a_watch_beside_detect_anomaly(box, writer, gpu, how, capsys):
    job = Job(gpu.device, is_full_size=gpu.is_real)
    model = torch.compile(job.model, disable=how == "eager" or not gpu.is_real)
    # 100 steps hold 5 with layer checks, and one with histograms.
    warm_up, steps, rounds = (100, 100, 2) if gpu.is_real else (1, 1, 1)

    def seconds(count, after=lambda loss: None, warm_up=3 if gpu.is_real else 1):
        for number in range(warm_up + count):
            if number == warm_up:
                gpu.catch_up()
                started = time.perf_counter()
            after(job.step(model))
        gpu.catch_up()
        return (time.perf_counter() - started) / count

    plain, watched = [], []
    for _ in range(rounds):
        plain.append(seconds(steps))
        with summaryd.watch(model, job.optimizer) as watch:
            watched.append(seconds(steps, watch.step, warm_up))
    with torch.autograd.set_detect_anomaly(True):
        anomaly = seconds(min(steps, 5))
    usual = statistics.mean(plain)
    if gpu.is_real:
        with capsys.disabled():
            print(
                f"\n{torch.cuda.get_device_name()}, {how}: a step takes {usual * 1e3:.1f} ms; a "
                f"watch adds {statistics.mean(watched) / usual - 1:.1%}, and detect_anomaly "
                f"{anomaly / usual - 1:.0%}"
            )
    assert watch.next_step == warm_up + steps and incidents(box, writer) == []
