"""Distils SmolLM2-360M-Instruct into the 135M model, on short answers from self-instruct.

race: three epochs against TRL's GKDTrainer on the same fixed rows, beside cross-entropy and stored scores.
entries: the size of stored scores, the error of `kl`, and that of the gradient for each way to keep 16 entries.
"""

import tempfile
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import torch
from datasets import Dataset
from torch import Tensor

import steelyard as sy
from benchmarks.harness import Turn, isolated, json_lines, memory_mb, parser_for, print_table, race
from benchmarks.speed.training import TakesTurns, peer_arguments, same_steps

STUDENT = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEACHER = "HuggingFaceTB/SmolLM2-360M-Instruct"
ROWS = 16
HELD_OUT_ROWS = 12
BATCH_SIZE = 8
EPOCHS = 3
LR = 5e-5
ENTRIES = 16
Rows = list[dict[str, Any]]


class Result(NamedTuple):
    seconds: list[float]  # of each step; the first includes all that comes before it
    first_loss: float
    memory_mb: float
    folder: str


def chats(data: Path) -> tuple[Rows, Rows]:
    """Returns the training rows and the held-out ones."""
    rows = []
    for row in json_lines(data / "self_instruct" / "user_oriented_instructions.jsonl"):
        instance = row["instances"][0]
        prompt = f"{row['instruction']}\n{instance['input']}".strip()
        answer = instance["output"]
        if len(prompt) < 250 and 120 < len(answer) < 600:
            rows.append({"messages": [{"role": "user", "content": prompt}, {"role": "assistant", "content": answer}]})
    train = []
    for start in range(0, ROWS, BATCH_SIZE):
        # Sorting each step by length spares TRL padding.
        train += sorted(rows[start : start + BATCH_SIZE], key=lambda row: len(str(row)))
    return train, rows[ROWS : ROWS + HELD_OUT_ROWS]


def saved(model: Any, tokenizer: Any, turn: Turn, first_loss: float, folder: str) -> Result:
    peak = memory_mb()
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return Result(turn.seconds, first_loss, peak, folder)


def run_steelyard(rows: Any, settings: dict[str, Any], folder: str, turn: Turn) -> Result:
    model, tokenizer = sy.load(STUDENT, precision="fp32")
    sy.loss(model, sy.encode([{"text": "This verifies the fast paths."}], tokenizer))
    settings = settings | {"lr": LR, "schedule": "constant", "warmup": 0, "shuffle": False, "precision": "fp32"}
    turn()
    result = sy.train(
        model, tokenizer, rows, batch_size=BATCH_SIZE, epochs=EPOCHS, callbacks=turn, progress=False, **settings
    )
    return saved(model, tokenizer, turn, result.history[0]["loss"], folder)


def run_trl(rows: Rows, micro_batch_size: int, folder: str, turn: Turn) -> Result:
    """With lmbda and beta at 0, GKD is the forward KL divergence on the given text."""
    from trl.experimental.gkd import GKDConfig, GKDTrainer

    model, tokenizer = sy.load(STUDENT, precision="fp32")
    model(torch.tensor([[1, 2, 3]]))  # a warm-up, as Steelyard gets one
    steps = same_steps(BATCH_SIZE, micro_batch_size, LR, EPOCHS)
    arguments = GKDConfig(lmbda=0, beta=0, temperature=1, **steps, **peer_arguments())
    turn()
    teacher = sy.load(TEACHER, precision="fp32")[0]
    trainer = GKDTrainer(model, teacher, arguments, train_dataset=Dataset.from_list(rows), processing_class=tokenizer)
    trainer.add_callback(TakesTurns(turn))
    trainer.train()
    return saved(model, tokenizer, turn, trainer.state.log_history[0]["loss"], folder)


def store_scores(rows: Rows, path: Path) -> None:
    sy.score(TEACHER, None, rows, top_logprobs=ENTRIES, out=path, progress=False)


def run_race(data: Path, folder: Path, micro_batch_size: int) -> None:
    rows, held_out = chats(data)
    isolated(store_scores, rows, folder / "scores.parquet")
    with_teacher = partial(run_steelyard, rows, {"objective": "distill", "teacher": TEACHER})
    with_scores = partial(run_steelyard, folder / "scores.parquet", {"objective": "distill"})
    with_trl = partial(run_trl, rows, micro_batch_size)
    # They race two at a time, since each takes several GB.
    races = [
        {"Steelyard, with teacher": with_teacher, f"TRL, micro-batches of {micro_batch_size}": with_trl},
        {"Steelyard, stored scores": with_scores, "Steelyard, cross-entropy": partial(run_steelyard, rows, {})},
    ]
    results: dict[str, Result] = {}
    for contestants in races:
        runs = [partial(run, str(folder / name)) for name, run in contestants.items()]
        results.update(zip(contestants, race(runs, EPOCHS * ROWS // BATCH_SIZE), strict=True))
    teacher, tokenizer = sy.load(TEACHER, precision="fp32")

    def kl(model: str) -> str:
        metrics = sy.evaluate(model, tokenizer, {"held": held_out}, reference_model=teacher, progress=False)
        return f"{metrics['held/kl']:.4f}"

    table: list[list[Any]] = [["Untrained", "", "", "", "", kl(STUDENT)]]
    for name, result in results.items():
        times = [f"{sum(result.seconds):.1f}", f"{median(result.seconds[1:]):.2f}"]
        table.append([name, *times, f"{result.memory_mb:,.0f}", f"{result.first_loss:.4f}", kl(result.folder)])
    print_table(["Run", "Seconds", "Median step", "Peak MB", "First loss", "Held-out KL"], table)


def at_weighted_tokens(model: Any, example: sy.Example) -> Tensor:
    """Returns the log-probabilities, as `[weighted tokens, vocabulary]`."""
    logits = model(torch.tensor([example.tokens])).logits[0, :-1]
    return logits[torch.tensor(example.weights[1:]) != 0].log_softmax(dim=1)


def sparse_loss(kind: str, student: Tensor, teacher: Tensor) -> Tensor:
    """Returns the cross-entropy against the teacher's log-probabilities, or against what `kind` keeps of them."""
    if kind == "dense":
        return -(teacher.exp() * student).sum()
    if kind == "sampled":
        sampled = teacher.exp().multinomial(ENTRIES, replacement=True)
        return -student.gather(1, sampled).sum() / ENTRIES
    top = teacher.topk(ENTRIES)
    if kind == "renormalised":
        return -(top.values.softmax(dim=1) * student.gather(1, top.indices)).sum()
    # "remainder" treats all tokens outside the top as one more entry.
    student_rest = student.scatter(1, top.indices, -torch.inf).logsumexp(dim=1)
    teacher_rest = 1 - top.values.exp().sum(dim=1)
    return -(top.values.exp() * student.gather(1, top.indices)).sum() - teacher_rest @ student_rest


def run_entries(data: Path, folder: Path) -> None:
    train, _ = chats(data)
    rows = train[:BATCH_SIZE]
    student, tokenizer = sy.load(STUDENT, precision="fp32")
    teacher, _ = sy.load(TEACHER, precision="fp32")
    examples = sy.encode(rows, tokenizer)
    with torch.no_grad():
        teacher_logprobs = torch.cat([at_weighted_tokens(teacher, example) for example in examples])
    student_logprobs = torch.cat([at_weighted_tokens(student.eval(), example) for example in examples])

    table = []
    torch.manual_seed(0)
    gradients = {}
    for kind in ("dense", "remainder", "renormalised", "sampled"):
        loss = sparse_loss(kind, student_logprobs, teacher_logprobs)
        parts = torch.autograd.grad(loss, list(student.parameters()), retain_graph=True)
        gradients[kind] = torch.cat([part.flatten() for part in parts])
        error = (gradients[kind] - gradients["dense"]).norm() / gradients["dense"].norm()
        table.append([f"Gradient's error, {kind}", f"{error:.1%}"])

    metrics = sy.evaluate(student, tokenizer, {"v": rows}, reference_model=teacher, progress=False)
    table.append(["kl", f"{metrics['v/kl']:.4f}"])
    dense_kl = (teacher_logprobs.exp() * (teacher_logprobs - student_logprobs)).sum(dim=1).mean()
    table.append(["Dense KL divergence", f"{dense_kl:.4f}"])

    tokens = len(teacher_logprobs)
    for name in ("scores.parquet", "scores.jsonl"):
        sy.score(teacher, tokenizer, rows, top_logprobs=ENTRIES, out=folder / name, progress=False)
        table.append([f"Bytes for a weighted token in {name}", f"{(folder / name).stat().st_size / tokens:.0f}"])
    print_table([f"On {tokens:,} tokens", "Value"], table)


def main() -> None:
    parser = parser_for(__doc__, with_model=False)
    parser.add_argument("experiment", choices=("race", "entries"))
    parser.add_argument("--size", type=int, default=2, help="TRL's micro-batch size")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if args.experiment == "race":
            run_race(args.data, Path(folder), args.size)
        else:
            run_entries(args.data, Path(folder))


if __name__ == "__main__":
    main()
