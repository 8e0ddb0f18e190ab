"""What reading a shared prefix once gains in a decode step, and what finding the prefixes costs the host."""

import argparse
import random
import statistics
from unittest import mock

from jkv.runtime import sharing
from jkv.runtime.sharing import Sharing
from scripts.experiments import Rows, Stepper, command_line, random_tokens, run, timed
from scripts.stand_in import stand_in


def decode(args: argparse.Namespace) -> Rows:
    """Milliseconds a step, with each sequence reading the prefix for itself and with the engine's choice."""
    stepper = Stepper(args.model, warm=False, max_num_seqs=64, max_num_batched_tokens=64)
    text = random_tokens(2048, random.Random(0))
    tokens = 6 * args.rounds + 64  # a round takes six steps, and no sequence may end before the last
    for seqs, prefix in ((64, 2048), (32, 2048), (64, 1024), (32, 1536), (64, 768)):
        if prefix + tokens >= stepper.engine.info.max_model_len:
            continue
        requests = [stepper.add([*text[:prefix], 20 + seq], tokens) for seq in range(seqs)]
        yield {"sequences": seqs, "prefix": prefix} | _in_turns(stepper, seqs, rounds=args.rounds, steps=2)
        for request in requests:
            stepper.engine.abort(request)
        stepper.finish()


def host(args: argparse.Namespace) -> Rows:
    """The same for 256 sequences on a stand-in device that takes no time, with an accelerator's rule."""
    for prefix in (0, 2048):
        with mock.patch.object(sharing, "CPU_COSTS", sharing.ACCELERATOR_COSTS):
            stepper, _ = stand_in(args.model, num_pages=16_000)
        rng = random.Random(0)
        text = random_tokens(prefix, rng)
        for _ in range(256):
            stepper.add(text + random_tokens(rng.randrange(32, 96), rng), 600)
        yield {"prefix": prefix} | _in_turns(stepper, 256, rounds=20, steps=8)


def _in_turns(stepper: Stepper, seqs: int, rounds: int, steps: int) -> dict[str, object]:
    engine, find, shared = stepper.engine, Sharing.forward, []
    while len({event.request_id for event in engine.step()}) < seqs:
        pass

    def noting(*arguments: object) -> object:
        shared.append(find(*arguments))  # type: ignore[arg-type]
        return shared[-1]

    def milliseconds(forward: object) -> float:
        with mock.patch.object(Sharing, "forward", forward):
            engine.step()  # a turn of the loop waits for the step before
            return 1e3 * statistics.median(timed(engine.step)[0] for _ in range(steps))

    # The first round compiles.
    times = [(milliseconds(lambda *_: None), milliseconds(noting)) for _ in range(rounds + 1)][1:]
    ratios = [apart / chosen for apart, chosen in times]
    return {
        "shares": any(shared),
        "apart": statistics.median(each for each, _ in times),
        "chosen": statistics.median(each for _, each in times),
        "speed-up": statistics.median(ratios),
        "lowest": min(ratios),
        "highest": max(ratios),
    }


if __name__ == "__main__":
    parser = command_line(__doc__)
    parser.add_argument("--rounds", type=int, default=9)
    run(parser, [decode, host])
