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
from benchmarks.speed.training import TakesTurns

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
    """Returns the training rows and the held-out ones. Each step is sorted by length, which spares TRL padding."""
    rows = []
    for row in json_lines(data / "self_instruct" / "user_oriented_instructions.jsonl"):
        instance = row["instances"][0]
        texts = {"user": f"{row['instruction']}\n{instance['input']}".strip(), "assistant": instance["output"]}
        if len(texts["user"]) < 250 and 120 < len(texts["assistant"]) < 600:
            rows.append({"messages": [{"role": role, "content": text} for role, text in texts.items()]})
    steps = [
        sorted(rows[start : start + BATCH_SIZE], key=lambda row: len(str(row))) for start in range(0, ROWS, BATCH_SIZE)
    ]
    return [row for step in steps for row in step], rows[ROWS : ROWS + HELD_OUT_ROWS]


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


def run_trl(rows: Rows, size: int, folder: str, turn: Turn) -> Result:
    """With lmbda and beta at 0, GKD is the forward KL divergence on the given text."""
    from trl.experimental.gkd import GKDConfig, GKDTrainer

    model, tokenizer = sy.load(STUDENT, precision="fp32")
    model(torch.tensor([[1, 2, 3]]))
    arguments = GKDConfig(
        folder,
        lmbda=0,
        beta=0,
        temperature=1,
        per_device_train_batch_size=size,
        gradient_accumulation_steps=BATCH_SIZE // size,
        learning_rate=LR,
        lr_scheduler_type="constant",
        num_train_epochs=EPOCHS,
        train_sampling_strategy="sequential",
        activation_checkpointing=False,
        bf16=False,
        use_cpu=not torch.cuda.is_available(),
        logging_steps=1,
        save_strategy="no",
        report_to="none",
    )
    turn()
    teacher = sy.load(TEACHER, precision="fp32")[0]
    trainer = GKDTrainer(model, teacher, arguments, train_dataset=Dataset.from_list(rows), processing_class=tokenizer)
    trainer.add_callback(TakesTurns(turn))
    trainer.train()
    return saved(model, tokenizer, turn, trainer.state.log_history[0]["loss"], folder)


def store_scores(rows: Rows, path: Path) -> None:
    sy.score(TEACHER, None, rows, top_logprobs=ENTRIES, out=path, progress=False)


def run_race(data: Path, folder: Path, size: int) -> None:
    rows, held_out = chats(data)
    isolated(store_scores, rows, folder / "scores.parquet")
    with_teacher = partial(run_steelyard, rows, {"objective": "distill", "teacher": TEACHER})
    with_scores = partial(run_steelyard, folder / "scores.parquet", {"objective": "distill"})
    # Two at a time, since each takes several GB.
    races = [
        {"Steelyard, with teacher": with_teacher, f"TRL, micro-batches of {size}": partial(run_trl, rows, size)},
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
    logits = model(torch.tensor([example.tokens])).logits[0, :-1]
    return logits[torch.tensor(example.weights[1:]) != 0].log_softmax(dim=1)


def sparse_loss(kind: str, ours: Tensor, theirs: Tensor) -> Tensor:
    """The cross-entropy against the teacher, or against what `kind` keeps of it."""
    if kind == "dense":
        return -(theirs.exp() * ours).sum()
    if kind == "sampled":
        return -ours.gather(1, theirs.exp().multinomial(ENTRIES, replacement=True)).sum() / ENTRIES
    top = theirs.topk(ENTRIES)
    if kind == "renormalised":
        return -(top.values.softmax(dim=1) * ours.gather(1, top.indices)).sum()
    our_rest = ours.scatter(1, top.indices, -torch.inf).logsumexp(dim=1)
    return -(top.values.exp() * ours.gather(1, top.indices)).sum() - (1 - top.values.exp().sum(dim=1)) @ our_rest


def run_entries(data: Path, folder: Path) -> None:
    rows = chats(data)[0][:BATCH_SIZE]
    student, tokenizer = sy.load(STUDENT, precision="fp32")
    teacher = sy.load(TEACHER, precision="fp32")[0]
    examples = sy.encode(rows, tokenizer)
    with torch.no_grad():
        theirs = torch.cat([at_weighted_tokens(teacher, example) for example in examples])
    ours = torch.cat([at_weighted_tokens(student.eval(), example) for example in examples])
    table = []
    torch.manual_seed(0)
    gradients = {}
    for kind in ("dense", "remainder", "renormalised", "sampled"):
        parts = torch.autograd.grad(sparse_loss(kind, ours, theirs), list(student.parameters()), retain_graph=True)
        gradients[kind] = torch.cat([part.flatten() for part in parts])
        error = (gradients[kind] - gradients["dense"]).norm() / gradients["dense"].norm()
        table.append([f"Gradient's error, {kind}", f"{error:.1%}"])
    metrics = sy.evaluate(student, tokenizer, {"v": rows}, reference_model=teacher, progress=False)
    table.append(["kl", f"{metrics['v/kl']:.4f}"])
    table.append(["Dense KL divergence", f"{(theirs.exp() * (theirs - ours)).sum(dim=1).mean():.4f}"])
    for name in ("scores.parquet", "scores.jsonl"):
        sy.score(teacher, tokenizer, rows, top_logprobs=ENTRIES, out=folder / name, progress=False)
        table.append([f"Bytes for a weighted token in {name}", f"{(folder / name).stat().st_size / len(theirs):.0f}"])
    print_table([f"On {len(theirs):,} tokens", "Value"], table)


def main() -> None:
    parser = parser_for(__doc__, with_model=False)
    parser.add_argument("experiment", choices=("race", "entries"))
    parser.add_argument("--size", type=int, default=2, help="TRL's rows in one forward pass")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if args.experiment == "race":
            run_race(args.data, Path(folder), args.size)
        else:
            run_entries(args.data, Path(folder))


if __name__ == "__main__":
    main()
