"""Believable agent traffic for the dashboard. No model is called, and no key is needed.

    python examples/traffic.py --duration 600

It serves /metrics, and exports traces if OTEL_EXPORTER_OTLP_ENDPOINT is set (extra `otlp`).
"""

import argparse
import contextlib
import itertools
import math
import random
import time
from collections import Counter

from budget_otel import Budget, BudgetExceeded, record_usage, setup, traced_budget

SMALL, LARGE = "claude-haiku-4-5", "claude-sonnet-4-5"

SUPPORT = Budget("support", tool_calls=6, repeats=2, model_calls=8, usd="0.25", seconds=60)
RESEARCH = Budget("research", tool_calls=5, tokens=60_000, usd="0.50", shadow=True)


class Traffic:
    """A shop's two agents. The same seed gives the same calls."""

    def __init__(self, seed=0, speed=1.0):
        self.random = random.Random(seed)
        self.speed = speed
        #: What happened, as the runs themselves report it.
        self.totals = Counter(runs=0, cut_short=0, refusals=0, shadow_refusals=0, usd=0)
        self._scenes = self._shuffled()

    def pause(self, typical_seconds):
        time.sleep(typical_seconds * self.random.lognormvariate(0, 0.5) / self.speed)

    @traced_budget(kind="model")
    def ask_model(self, model, turn):
        self.pause(0.06 if model == SMALL else 0.15)
        prompt, transcript = 1800, self.random.randint(400, 900) * (turn + 1)
        record_usage(
            model=model,
            input_tokens=prompt + transcript,
            output_tokens=self.random.randint(60, 400),
            cache_read_tokens=prompt if turn else 0,
            cache_write_tokens=0 if turn else prompt,
        )

    @traced_budget
    def find_order(self, number):
        self.pause(0.02)

    @traced_budget
    def track_parcel(self, number):
        self.pause(0.08)

    @traced_budget(usd="0.01")
    def search_web(self, page):
        self.pause(0.25)

    def agent(self, budget, model, calls):
        """Make one tool call a turn, and answer when they are done or one is refused."""
        with budget.run() as run, contextlib.suppress(BudgetExceeded):
            self.ask_model(model, 0)
            for turn, (tool, argument) in enumerate(calls, 1):
                try:
                    tool(argument)
                except BudgetExceeded:
                    self.ask_model(model, turn)
                    break
                self.ask_model(model, turn)
        shadow = sum(refusal.shadow for refusal in run.refusals)
        self.totals.update(
            runs=1,
            cut_short=run.cut_short,
            refusals=len(run.refusals) - shadow,
            shadow_refusals=shadow,
            usd=run.used.usd,
        )

    def healthy(self):
        calls = [(self.find_order, 1), (self.track_parcel, 1), (self.search_web, 1)]
        self.agent(SUPPORT, SMALL, calls[: self.random.choice((1, 1, 2, 2, 2, 3))])

    def retry_loop(self):
        """The carrier has no news, and the model keeps asking."""
        self.agent(SUPPORT, SMALL, [(self.find_order, 1), *[(self.track_parcel, 1)] * 10])

    def too_broad(self):
        """Where is everything that I have ever ordered?"""
        self.agent(SUPPORT, LARGE, [(self.find_order, number) for number in range(40)])

    def research(self, pages=(2, 5)):
        self.agent(RESEARCH, LARGE, [(self.search_web, page) for page in range(self.random.randint(*pages))])

    def deep_research(self):
        """More than the shadow budget would allow."""
        self.research(pages=(6, 9))

    def stray_call(self):
        """A background job that nobody put in a run."""
        self.find_order(1)
        self.healthy()

    def _shuffled(self):
        # A deck and not dice, so that every 20 runs hold every scene.
        deck = [self.healthy] * 12 + [self.research] * 4
        deck += [self.retry_loop, self.too_broad, self.deep_research, self.stray_call]
        while True:
            self.random.shuffle(deck)
            yield from deck

    def play(self, runs=None, seconds=math.inf):
        end = time.monotonic() + seconds
        for scene in itertools.islice(self._scenes, runs):
            scene()
            if time.monotonic() >= end:
                break


def positive(kind):
    def number(text):
        if not (value := kind(text)) > 0:
            raise argparse.ArgumentTypeError(f"must be more than 0, got {text}")
        return value

    return number


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    length = parser.add_mutually_exclusive_group()
    length.add_argument("--duration", type=positive(float), default=20, help="seconds, or inf (default: 20)")
    length.add_argument("--runs", type=positive(int), help="stop after this many runs instead")
    parser.add_argument("--host", default="127.0.0.1", help="where /metrics is served (default: 127.0.0.1)")
    parser.add_argument("--port", type=int, default=9464, help="0 picks a free one (default: 9464)")
    parser.add_argument("--seed", type=int, default=0, help="the same seed gives the same calls")
    parser.add_argument("--speed", type=positive(float), default=1, help="2 makes calls twice as fast")
    options = parser.parse_args()

    try:
        telemetry = setup(metrics_port=options.port, metrics_host=options.host)
    except (OSError, ValueError) as error:
        parser.error(str(error))
    print(f"Metrics are at {telemetry.metrics_url}", flush=True)
    traffic = Traffic(options.seed, options.speed)
    with contextlib.suppress(KeyboardInterrupt):
        traffic.play(options.runs, math.inf if options.runs else options.duration)
    telemetry.shutdown()
    print(
        "{runs} runs, {cut_short} cut short, {refusals} refusals, {shadow_refusals} shadow refusals, "
        "${usd:.2f}".format_map(traffic.totals)
    )


if __name__ == "__main__":
    main()
