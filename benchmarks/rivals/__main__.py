"""Run Perdure beside its rivals: `python benchmarks/rivals`. It takes about half an hour."""

import argparse
import asyncio
import json
import random
import tempfile
from contextlib import aclosing
from pathlib import Path

from lineup import LINEUP
from report import Results, tables
from stage import Player, Stage
from workloads import WORKLOADS, Workload

_WARM_UP = Workload("", turns=2, runs=4, at_once=2)


async def measure(names: list[str], workloads: list[str], repeats: int | None, out: Path | None) -> Results:
    results: Results = {key: {} for key in workloads}
    with tempfile.TemporaryDirectory() as folder:
        async with aclosing(Stage(Path(folder))) as stage:
            await stage.start()
            players = [Player(stage, name) for name in names]
            for player in players:
                await player.start()
                await player.measure(_WARM_UP)
            for key in workloads:
                for repeat in range(repeats or WORKLOADS[key].repeats):
                    order = random.Random(f"{key}{repeat}").sample(players, len(players))
                    for name, figures in (await _round(order, WORKLOADS[key])).items():
                        results[key].setdefault(name, []).append(figures)
                        print(f"{key:9} {name:15} {figures['seconds']:8.3f} s", flush=True)
                    if out:
                        out.write_text(json.dumps(results))
    return results


async def _round(players: list[Player], workload: Workload) -> dict[str, dict[str, float]]:
    if workload.delay >= 0:
        return {player.name: await player.measure(workload) for player in players}
    turn, able = asyncio.Lock(), [player for player in players if player.contender.recovers]
    figures = await asyncio.gather(*(player.recover(workload, turn) for player in able))
    return {player.name: each for player, each in zip(able, figures, strict=True)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=LINEUP, default=list(LINEUP), help="contenders")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--repeats", type=int, help="in place of each workload's own number")
    parser.add_argument("--out", type=Path, help="a JSON file for every measurement")
    given = parser.parse_args()
    print(tables(asyncio.run(measure(given.only, given.workloads, given.repeats, given.out))))


main()
