"""Put the guarantees to the test from outside: `python chaos --help`. Linux only."""

import argparse
import asyncio
import logging
import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "tests"))

import measures
import storm
from bench import Bench
from sabotage import SABOTAGES


def main() -> int:
    parser = argparse.ArgumentParser(prog="python chaos", description=__doc__)
    commands = parser.add_subparsers(required=True)

    def command(name, work, **defaults):
        sub = commands.add_parser(name, help=work.__doc__, description=work.__doc__)
        sub.set_defaults(work=work)
        sub.add_argument(
            "--keep", type=Path, help="a new folder in which to leave the ledger, logs and server"
        )
        for option, default in defaults.items():
            sub.add_argument(
                f"--{option.replace('_', '-')}", type=int, default=default, help=f"default {default}"
            )
        return sub

    run = command("run", storm.run, runs=500, faults=50, workers=3, at_once=20, seed=1)
    run.add_argument("--sabotage", choices=SABOTAGES, help="break a guarantee, to see the checker fail")
    command("recovery", measures.recovery, trials=5)
    command("memory", measures.memory, runs=5000)
    command("approvals", measures.approvals, runs=2000)
    options = vars(parser.parse_args())
    work, keep = options.pop("work"), options.pop("keep")
    if keep and keep.exists():
        parser.error(f"{keep} exists. Name a new folder.")
    logging.getLogger("perdure").setLevel(logging.ERROR)
    with Bench(keep) as bench:
        problems = asyncio.run(work(bench, **options))
    print("\n".join(f"BROKEN {problem}" for problem in problems) or "Every check held.")
    return bool(problems)


sys.exit(main())
