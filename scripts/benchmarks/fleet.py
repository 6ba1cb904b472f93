"""A simulation, in virtual time: the share of a large fleet's capacity that a run uses."""

import argparse
import asyncio
import logging
import random

from common import print_table
from workload import draw_words, fresh_prompts, standard_job

from tests.support.simulation import Outcome, simulate, url_of
from tests.support.simulation.server import MAX_SEQUENCES, STEP_OVERHEAD_TOKENS, SimulatedServer
from tests.support.simulation.words import NAME, WordModel

NODES_PER_SECOND = 40
CACHE_TOKENS = 93_184  # 2 GiB of SmolLM2-135M
SCENARIOS = ("equal", "unequal", "no-metrics", "outage")
OUTAGE = 0.25, 0.5  # from and to, as shares of the ideal time
OUTAGE_SHARE = 8  # one replica in this many


def run(servers: list[SimulatedServer], num_rows: int, script: object = None) -> Outcome:
    urls = [url_of(i) for i in range(len(servers))]
    job = standard_job({"generator.model": NAME, "generator.servers": urls})
    return simulate(job, fresh_prompts(draw_words(num_rows, 170)), servers, script)


def least_tokens_per_node() -> float:
    """With a cache that evicts nothing and every batch full, steps' overhead counted as tokens."""
    server = SimulatedServer(WordModel(), cache_tokens=10**9)
    num_nodes = run([server], 256).num_nodes
    step_tokens = standard_job().generator.step_tokens
    prefill = (server.cache.num_queried - server.cache.num_hit) / num_nodes
    return prefill + step_tokens - 1 + step_tokens * STEP_OVERHEAD_TOKENS / MAX_SEQUENCES


def measure(scenario: str, num_replicas: int, num_rows: int, tokens_per_node: float) -> list[str]:
    model = WordModel()
    factors = (0.5, 1.5) if scenario == "unequal" else (1, 1)
    rates = [NODES_PER_SECOND * factors[i % 2] for i in range(num_replicas)]
    servers = [
        SimulatedServer(model, rate * tokens_per_node, CACHE_TOKENS, scenario != "no-metrics")
        for rate in rates
    ]
    ideal_seconds = num_rows * standard_job().search.budget / sum(rates)
    failing = servers[: num_replicas // OUTAGE_SHARE] if scenario == "outage" else []
    start, end = (share * ideal_seconds for share in OUTAGE)

    async def fail_and_recover() -> None:
        for seconds, state in ((start, "dead"), (end - start, "up")):
            await asyncio.sleep(seconds)
            for server in failing:
                server.state = state

    outcome = run(servers, num_rows, fail_and_recover)
    capacity = sum(rates) * outcome.seconds - len(failing) * NODES_PER_SECOND * (end - start)
    figures = outcome.seconds, outcome.nodes_per_second
    return [scenario, *(f"{each:,.0f}" for each in figures), f"{outcome.num_nodes / capacity:.1%}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scenarios", nargs="*", default=SCENARIOS, help=", ".join(SCENARIOS))
    parser.add_argument("--replicas", type=int, default=64)
    parser.add_argument("--rows", type=int, default=10_240)
    options = parser.parse_args()
    if unknown := set(options.scenarios) - set(SCENARIOS):
        parser.error(f"no scenario {unknown.pop()}")
    logging.disable(logging.WARNING)
    random.seed(0)
    tokens = least_tokens_per_node()
    lines = (measure(each, options.replicas, options.rows, tokens) for each in options.scenarios)
    print_table(["Fleet", "Virtual seconds", "Nodes/s", "Capacity used"], lines)


if __name__ == "__main__":
    main()
