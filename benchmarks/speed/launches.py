"""What decides the speed of generation on a GPU, counted on the tests' simulated device.

The counts are the decoder's passes, the operations that would each launch a kernel, and the waits for the device.
`model.generate` takes all prompts in one batch, as it would on a GPU.
"""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain
from pathlib import Path

import steelyard as sy
from benchmarks.harness import parser_for, print_table
from benchmarks.speed import generation
from tests.support import simulated_device

WORKS = ("greedy", "beams", "gsm8k-answers", "shared-prefix")
HEADER = ("Work", "Generator", "Passes", "Operations", "Waits")


def lines(name: str, data: Path) -> Iterator[tuple[str, ...]]:
    work = generation.work_named(name, data)
    model, tokenizer = sy.load(work.model, precision="fp32")
    passes = generation.counting_passes(model)
    generators: dict[str, Callable[[generation.Work], list[str]]] = {
        "Steelyard": partial(generation.steelyard_generate, model, tokenizer),
        "generate": partial(generation.sorted_generate, model, tokenizer, str(len(work.rows))),
    }
    for generator, generate in generators.items():
        generate(work.warm_up)
        passes.clear()
        with simulated_device.measured() as counts:
            generate(work)
        yield name, generator, f"{len(passes):,}", f"{counts.operations.total():,}", f"{counts.waits.total():,}"


def main() -> None:
    parser = parser_for(__doc__, with_model=False)
    parser.add_argument("work", nargs="*", help=f"by default all: {' '.join(WORKS)}")
    args = parser.parse_args()
    simulated_device.install()
    names = args.work or WORKS
    print_table(HEADER, chain.from_iterable(lines(name, args.data) for name in names))


if __name__ == "__main__":
    main()
