"""Times the loss on GSM8K answers against `Trainer.evaluate` and TRL's, after two rows to warm up."""

import time

from transformers import AutoTokenizer

import steelyard as sy
from benchmarks.harness import gsm8k, isolated, parser_for, print_table
from benchmarks.speed.training import Work, labelled, make_peer


def run_steelyard(name: str, examples: list[sy.Example], precision: str) -> tuple[float, float]:
    model, tokenizer = sy.load(name)
    sy.evaluate(model, tokenizer, {"warm": examples[:2]}, precision=precision, progress=False)
    start = time.perf_counter()
    loss = sy.evaluate(model, tokenizer, {"val": examples}, precision=precision, progress=False)["val/loss"]
    return time.perf_counter() - start, loss


def run_peer(peer: str, name: str, examples: list[sy.Example], precision: str) -> tuple[float, float]:
    trainer = make_peer(peer, Work(name, [], precision), examples, prediction_loss_only=True)
    trainer.evaluate(labelled(examples[:2]))
    start = time.perf_counter()
    loss = trainer.evaluate()["eval_loss"]
    return time.perf_counter() - start, loss


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--precision", choices=("bf16", "fp32"), default="fp32")
    parser.add_argument("--rows", type=int, default=32)
    parser.add_argument("--peers", default="trainer:2,trainer:4,trl:4", help="each with its batch size")
    args = parser.parse_args()
    encoded = sy.encode(gsm8k(args.data, "test")[: args.rows], AutoTokenizer.from_pretrained(args.model))
    examples = sorted(encoded, key=lambda example: len(example.tokens))  # spares Trainer most of its padding
    results = {"steelyard": isolated(run_steelyard, args.model, examples, args.precision)}
    for peer in args.peers.split(","):
        results[peer] = isolated(run_peer, peer, args.model, examples, args.precision)
    best_peer = min(seconds for name, (seconds, _) in results.items() if name != "steelyard")
    table = []
    for name, (seconds, loss) in results.items():
        table.append((name, f"{seconds:.1f}", f"{best_peer / seconds:.2f}x", f"{loss:.4f}"))
    print_table((args.precision, "Seconds", "Against the best peer", "Loss"), table)


if __name__ == "__main__":
    main()
