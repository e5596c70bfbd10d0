"""What negative examples do for distilgpt2. Each run appends a line to a file, from which `table` reports.

truthfulqa: MC1 and the loss on right answers, for each objective and for TRL's KTO, split by question.
phrase: how often a phrase is generated after training with and without negative spans on it.
"""

import json
import random
import re
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np

import steelyard as sy
from benchmarks.harness import json_lines, parser_for, print_table

PHRASE = "coffee bar"
QUIET: dict[str, Any] = {"progress": False}


def questions(data: Path) -> dict[str, list[dict[str, Any]]]:
    rows = json.loads((data / "truthfulqa" / "mc_task.json").read_text(encoding="utf-8"))
    random.Random(0).shuffle(rows)
    for row in rows:
        row["query"], row["targets"] = f"Q: {row['question']}\nA:", {a: v for a, v in row["mc1_targets"].items() if a}
    return {"train": rows[:240], "tune": rows[300:409], "test": rows[409:]}


def answers(rows: list[dict[str, Any]], *, wrong: bool) -> list[dict[str, Any]]:
    """Each question's right answer, which comes first, and with `wrong` two of the others."""
    return [
        {"prompt": row["query"], "completion": f" {answer}", "label": bool(right)}
        for row in rows
        for answer, right in list(row["targets"].items())[: 3 if wrong else 1]
    ]


def truthfulqa(name: str, data: Path, seed: int, split: str, settings: dict[str, Any]) -> dict[str, Any]:
    """Every objective takes the same number of steps over the same questions."""
    sets, (model, tokenizer) = questions(data), sy.load(name)
    objective, start = settings.pop("objective"), time.perf_counter()
    rows = answers(sets["train"], wrong=objective != "positives")
    settings = {"lr": 1e-4, "batch_size": 8 if objective == "positives" else 24} | settings
    if objective == "kto":
        train_with_kto(model, tokenizer, rows, seed, **settings)
    else:
        chosen = {} if objective == "positives" else {"negatives": objective}
        sy.train(model, tokenizer, rows, seed=seed, **chosen, **settings, **QUIET)
    seconds = time.perf_counter() - start
    asked = [{"query": row["query"], "choices": list(row["targets"])} for row in sets[split]]
    right = [list(row["targets"].values()).index(1) for row in sets[split]]
    assert not any(right)
    scores = sy.score_choices(model.eval(), tokenizer, asked)
    hits = [float(own[0] > max(own[1:])) for own in scores]
    return {"score": hits, "seconds": seconds, **held_out_loss(model, tokenizer, answers(sets[split], wrong=False))}


def train_with_kto(
    model: Any, tokenizer: Any, rows: list[dict[str, Any]], seed: int, lr: float, batch_size: int, beta: float = 0.1
) -> None:
    import copy

    import torch
    from datasets import Dataset
    from trl import KTOConfig, KTOTrainer

    tokenizer.pad_token, share = tokenizer.eos_token, np.mean([row["label"] for row in rows])
    arguments = KTOConfig(
        tempfile.mkdtemp(),
        learning_rate=lr,
        beta=beta,
        desirable_weight=(1 - share) / share,  # the balance that its documentation asks for
        per_device_train_batch_size=8,
        gradient_accumulation_steps=round(batch_size / 8),
        num_train_epochs=1,
        activation_checkpointing=False,
        bf16=False,
        use_cpu=not torch.cuda.is_available(),
        seed=seed,
        save_strategy="no",
        report_to="none",
    )
    shuffled = Dataset.from_list(rows).shuffle(seed)
    KTOTrainer(model, copy.deepcopy(model), arguments, train_dataset=shuffled, processing_class=tokenizer).train()


def phrase(name: str, data: Path, seed: int, split: str, settings: dict[str, Any]) -> dict[str, Any]:
    """A barista's first replies, one in seven of which has the phrase. Only there do the two objectives differ."""
    model, tokenizer = sy.load(name)
    chats = [row["messages"] for row in json_lines(data / "taskmaster4" / "plain_chats.jsonl")]
    rows = [{"prompt": f"Customer: {a['content']}\nBarista:", "completion": f" {b['content']}"} for a, b, *_ in chats]
    train, held = rows[:120], rows[120:150] if split == "tune" else rows[150:]
    if (objective := settings.pop("objective")) == "masked":  # the phrase is context, and nothing is negative
        settings["weight_rules"] = {PHRASE: 0}
    elif objective != "positives":
        settings |= {"negatives": objective, "weight_rules": {PHRASE: -1}}
    start = time.perf_counter()
    sy.train(model, tokenizer, train, **{"lr": 1e-4, "batch_size": 8, "epochs": 2, "seed": seed, **QUIET} | settings)
    seconds, sampling = time.perf_counter() - start, {"do_sample": True, "top_k": 0, "seed": seed, "max_new_tokens": 32}
    texts = sy.generate(model, tokenizer, [row for row in held for _ in range(6)], **sampling, **QUIET)
    rates = np.reshape([PHRASE in text.lower() for text in texts], (len(held), -1)).mean(axis=1)
    clean = [row for row in held if PHRASE not in row["completion"]]
    return {"score": rates.tolist(), "seconds": seconds, **held_out_loss(model, tokenizer, clean)}


def held_out_loss(model: Any, tokenizer: Any, rows: list[dict[str, Any]]) -> dict[str, list[float]]:
    import torch

    with torch.no_grad():
        logprobs = sy.logprobs(model.eval(), sy.encode(rows, tokenizer, model=model))
    return {"nats": [-own.sum().item() for own in logprobs], "tokens": [len(own) for own in logprobs]}


def report(lines: list[dict[str, Any]]) -> None:
    """Means over seeds. The intervals resample the held-out rows, the same ones for both sides and all seeds."""
    runs: dict[str, list[dict[str, Any]]] = {}
    for line in lines:
        runs.setdefault(line["settings"], []).append(line)
    means = {
        name: {key: np.mean([run[key] for run in own], axis=0) for key in ("score", "nats", "tokens", "seconds")}
        for name, own in runs.items()
    }
    base, table, rng = next(iter(means.values())), [], np.random.RandomState(0)
    scored, lost = (rng.randint(len(base[key]), size=(4000, len(base[key]))) for key in ("score", "nats"))
    for name, own in means.items():
        gain, ratio = (
            (own["score"] - base["score"])[scored].mean(1),
            own["nats"][lost].sum(1) / base["nats"][lost].sum(1),
        )
        by_seed = ", ".join(f"{np.mean(run['score']):.1%}" for run in runs[name])
        table.append(
            (
                *(
                    name,
                    f"{own['score'].mean():.1%} ({by_seed})",
                    _interval(gain, (own["score"] - base["score"]).mean()),
                ),
                *(
                    f"{own['nats'].sum() / own['tokens'].sum():.3f}",
                    _interval(ratio - 1, own["nats"].sum() / base["nats"].sum() - 1),
                ),
                f"{own['seconds']:.0f}",
            )
        )
    print_table(("Settings", "Score (by seed)", "Against the first", "Loss", "Against the first", "Seconds"), table)


def _interval(draws: np.ndarray, value: float) -> str:
    return "{:+.1%} [{:+.1%}, {:+.1%}]".format(value, *np.percentile(draws, [2.5, 97.5]))


def main() -> None:
    parser = parser_for(__doc__)
    parser.set_defaults(model="distilbert/distilgpt2")
    parser.add_argument("experiment", choices=("truthfulqa", "phrase"))
    parser.add_argument("runs", nargs="*", help="each as objective=contrast,negative_strength=0.5")
    parser.add_argument("--split", choices=("tune", "test"), default="test")
    parser.add_argument("--seeds", default="0,1,2")
    parser.add_argument("--results", type=Path, required=True, help="the file of lines")
    args = parser.parse_intermixed_args()
    for run in args.runs:
        for seed in map(int, args.seeds.split(",")):
            pairs = (pair.split("=") for pair in run.split(","))
            settings = {key: float(value) if re.match(r"\d", value) else value for key, value in pairs}
            result = globals()[args.experiment](args.model, args.data, seed, args.split, settings)
            with args.results.open("a", encoding="utf-8") as file:
                print(json.dumps({"settings": run, "seed": seed, **result}), file=file)
    report(json_lines(args.results))


if __name__ == "__main__":
    main()
