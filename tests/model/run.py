"""Play many seeds: `python tests/model/run.py SEEDS [FIX_TO_REMOVE]`.

SEEDS is a count, such as 500, or a range with both ends included, such as 17-17. Each failing seed prints its story.
"""

import argparse
import signal
import sys
from collections import Counter
from contextlib import nullcontext
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent))

from model.fixes import FIXES
from model.player import play


def seed_range(text):
    first, dash, last = text.partition("-")
    if dash:
        return range(int(first), int(last) + 1)
    return range(int(text))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("seeds", type=seed_range)
    parser.add_argument("fix_to_remove", nargs="?", choices=sorted(FIXES))
    arguments = parser.parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that the game ends the tries at its gates.
    failed = []
    moves = Counter()
    with FIXES[arguments.fix_to_remove].removed() if arguments.fix_to_remove else nullcontext():
        for seed in arguments.seeds:
            game = play(seed)
            moves += game.moves
            if game.violation:
                failed.append(seed)
                print(game, end="\n\n", flush=True)
            else:
                print(f"Seed {seed} holds.", file=sys.stderr)
    print("Moves:", ", ".join(f"{count} {move}" for move, count in moves.most_common()))
    print(f"{len(failed)} of {len(arguments.seeds)} seeds failed: {failed}")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
