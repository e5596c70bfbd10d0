"""Whether a span weighted 4 ends with a lower held-out loss than in the same run with equal weights."""

import math

import torch

import steelyard as sy
from benchmarks.harness import gsm8k, parser_for, print_table


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--steps", type=int, default=24)
    parser.add_argument("--held-out", type=int, default=100)
    args = parser.parse_args()
    table = []
    result_losses = []  # for each run, the mean loss on each held-out row's result
    for weight in (1, 4):
        model, tokenizer = sy.load(args.model)
        data = gsm8k(args.data, "train", result=weight)
        sy.train(model, tokenizer, data, max_steps=args.steps, batch_size=8, lr=1e-4, progress=False)
        # Here the weight only marks the result's tokens.
        held_out = sy.encode(gsm8k(args.data, "test", result=4)[: args.held_out], tokenizer)
        with torch.no_grad():
            losses = [-values.cpu() for values in sy.logprobs(model, held_out)]
        in_result = []
        for example in held_out:
            weights = torch.tensor(example.weights)
            in_result.append(weights[weights != 0] == 4)
        result_loss = torch.stack([loss[mask].mean() for loss, mask in zip(losses, in_result, strict=True)])
        reasoning_loss = torch.cat(losses)[~torch.cat(in_result)].mean()
        result_losses.append(result_loss)
        table.append((weight, f"{result_loss.mean():.4f}", f"{reasoning_loss:.4f}"))
    print_table(("Weight of the result", "Held-out loss on the result", "On the reasoning"), table)
    change = result_losses[1] - result_losses[0]
    margin = 1.96 * change.std() / math.sqrt(len(change))
    print(f"\nChange on the result, paired by row: {change.mean():+.4f} ± {margin:.4f} (95%)")


if __name__ == "__main__":
    main()
