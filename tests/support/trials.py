"""What the tests of recovery and of several processes run in a child process."""

import itertools
import json
import os
import re
import signal
import time
from pathlib import Path

import torch
from checkpoints import CHECKPOINTS, tiny_checkpoint
from processes import steelyard
from safetensors.torch import load_file
from tiny import tiny_model
from tiny_tokenizers import tiny_tokenizer
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

import steelyard as sy
from steelyard.data.store import cache
from steelyard.data.tokens.tokenize import ExampleTokenizer
from steelyard.distributed import ddp, fsdp
from steelyard.distributed.sharded_loading import is_placeholder
from steelyard.logging import recording_warnings
from steelyard.runs import checkpoint_files

WORDS = ["one", "two", "three", "the cat", "is good", "football"]
ROWS = [
    {"prompt": f"{n // 2} " + " ".join(WORDS[: 1 + n // 2 % 5]), "completion": f" {WORDS[n % 6]}" * (1 + n % 4)}
    | {"negative": n % 6 == 1}
    for n in range(13)
]


def lines_of(out):
    """Without the times."""
    lines = map(json.loads, (Path(out) / "metrics.jsonl").read_text(encoding="utf-8").splitlines())
    return [{key: value for key, value in line.items() if not key.endswith(("elapsed", "seconds"))} for line in lines]


def weights_of(folder):
    (path,) = Path(folder).glob("*.safetensors")
    return load_file(path)


def wait_for(condition):
    deadline = time.monotonic() + 200
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)


def killed_while_saving(count, *arguments):
    """The command, killed once the tensors of its `count`th checkpoint are half written."""
    write, saves = checkpoint_files.write_tensors, iter(range(1, 1000))

    def write_half(tensors, folder, ranks):
        files = write(tensors, folder, ranks)
        if next(saves) == count:
            os.truncate(path := folder / min(files), path.stat().st_size // 2)
            os.kill(os.getpid(), signal.SIGKILL)
        return files

    checkpoint_files.write_tensors = write_half
    steelyard(*arguments)


def with_file_limit(size, *arguments):
    import resource

    resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))
    steelyard(*arguments)


def signalled(number, in_evaluation, out, family="gpt2"):
    """Gets the signal in step 3, or in the evaluation after it. With no number, it runs to the end."""
    model, calls = tiny_model(family, torch.float32), []
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job ignores it

    def evaluator(*_):
        calls.append(1)
        if number and in_evaluation and len(calls) == 4:
            os.kill(os.getpid(), number)
            time.sleep(600)
        return 1.0

    def in_step(module, *_):
        if number and not in_evaluation and module.training and len(calls) == 3 and os.environ.get("RANK") != "0":
            os.kill(os.getpid(), number)

    model.register_forward_pre_hook(in_step)
    settings = {"max_steps": 6, "batch_size": 4, "eval_every": 1, "resume": True, "micro_batch_tokens": 4000}
    settings |= {"precision": "fp32"}
    try:
        sy.train(model, tiny_tokenizer(), ROWS, evals={"own": evaluator, "val": ROWS}, out=out, **settings)
    except KeyboardInterrupt:
        raise SystemExit(130) from None


def under_memory_cap(spare_bytes, work):
    """Wide layers make activations, and not weights, the bulk of the memory."""
    import resource

    model, tokenizer = tiny_model(dtype=torch.float32, intermediate_size=8192, num_hidden_layers=1), tiny_tokenizer()
    rows = [{"prompt": f"{n} " + "one two " * 60, "completion": " three"} for n in range(10, 26)]
    settings = {"micro_batch_tokens": 100_000, "prompt_weight": 1, "progress": False, "precision": "fp32"}
    sy.train(model, tokenizer, [{"text": "one two"}], lr=0, **settings)
    if spare_bytes:
        pages = int(Path("/proc/self/statm").read_text().split()[0])
        resource.setrlimit(resource.RLIMIT_AS, (pages * resource.getpagesize() + spare_bytes, resource.RLIM_INFINITY))
    if work == "generate":
        return sy.generate(model, tokenizer, rows, max_new_tokens=3, **settings)
    if work == "score":
        return sy.evaluate(model, tokenizer, {"a": rows}, **settings)["a/loss"]
    return [
        (line["loss"], line["grad_norm"]) for line in sy.train(model, tokenizer, rows, max_steps=2, **settings).history
    ]


def trained(family, settings):
    """13 rows in steps of 4 leave one for the last step, so that a second process has none."""
    model = tiny_checkpoint(family) if family in CHECKPOINTS else tiny_model(family, torch.float32, dropout_rate=0.0)
    tokenizer = tiny_tokenizer()
    quiz = [{"query": row["prompt"], "choices": WORDS[:3], "answer": 0} for row in ROWS[:7]]
    evals = {"seven": ROWS[:7], "one": ROWS[:1], "quiz": quiz}
    if family != "t5" or settings.get("parallel") != "fsdp":
        evals["text"] = {"data": ROWS[2:7], "metrics": "chrf", "max_new_tokens": 6, "num_beams": 2}
    usual = {"batch_size": 4, "lr": 1e-3, "micro_batch_tokens": 24, "precision": "fp32", "eval_every": 2}
    sy.train(model, tokenizer, ROWS, evals=evals, **usual | settings)


def stopped_by_one_rank():
    def stop(event):
        return event.step == 2 and not event.is_main

    return sy.train(tiny_model(dtype=torch.float32), tiny_tokenizer(), ROWS, max_steps=4, callbacks=stop).metrics[
        "step"
    ]


def one_rank_fails(how, parallel):
    model = tiny_model(dtype=torch.float32, intermediate_size=8192)  # enough for several of DDP's buckets

    def fail(module, args):
        if module.training and os.environ.get("RANK") == "1":
            if how == "dies":
                os.kill(os.getpid(), signal.SIGKILL)
            if how == "freezes":
                os.kill(os.getpid(), signal.SIGSTOP)
            if how == "memory" and args[0].numel() > 25:
                raise torch.OutOfMemoryError

    def run_out(_):
        raise torch.OutOfMemoryError

    def fail_later(module, _, output):
        # The last layer's gradients are on their way by then.
        if how == "backward" and output.requires_grad and os.environ.get("RANK") == "1" and output.shape[1] > 25:
            output.register_hook(run_out)

    model.model.embed_tokens.register_forward_pre_hook(fail)
    model.model.layers[0].register_forward_hook(fail_later)
    settings = {
        "max_steps": 3,
        "parallel": parallel,
        "precision": "fp32",
        "rank_timeout": "3s" if how == "freezes" else "9m",
    }
    history = sy.train(model, tiny_tokenizer(), ROWS, **settings).history
    return [line["grad_norm"] for line in history]


def resident_memory(steps):
    def megabytes(*_):
        return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 1e6

    evals = {"val": ROWS, "text": {"data": ROWS[2:5], "metrics": "rouge", "max_new_tokens": 4}, "memory": megabytes}
    settings = {"max_steps": steps, "batch_size": 4, "eval_every": steps // 40, "progress": False}
    history = sy.train(tiny_model("gpt2", torch.float32), tiny_tokenizer(), ROWS, evals=evals, **settings).history
    return [line["memory/score"] for line in history if "memory/score" in line]


SHARDS_READ = []


def counted_rows(start=0):
    for number in itertools.count(start):
        yield {"text": f"{number} {WORDS[number % 6]}", "id": number}


def sharded_rows(shards):
    for shard in shards:
        SHARDS_READ.append(shard)
        yield from itertools.islice(counted_rows(4 * shard), 4)


def streamed(out, parallel):
    """Returns how many rows this rank has read."""
    rows, settings = counted_rows(), {"stream": True, "shuffle_buffer": 5, "max_steps": 6, "save_every": 3}
    settings |= {"batch_size": 4, "lr": 1e-3, "precision": "fp32", "resume": True, "lora": 2}
    sy.train(tiny_model(dtype=torch.float32), tiny_tokenizer(), rows, out=out, parallel=parallel, **settings)
    return next(rows)["id"]


def by_name(folder, settings, environment=None):
    """Trains a saved model. Returns the share of its layers that was read whole, and the sizes of what was gathered."""
    os.environ.update(environment or {})
    sizes, shard, full_tensor = {"loaded": 0, "gathered": []}, fsdp.shard, fsdp.full_tensor

    def counting_shard(model, *args):
        layers = [
            p for name, p in model.named_parameters() if "lora" not in name and re.search(r"\.(layers|block)\.", name)
        ]
        sizes["loaded"] = sum(p.numel() for p in layers if not is_placeholder(p)) / sum(p.numel() for p in layers)
        shard(model, *args)

    fsdp.shard = counting_shard
    fsdp.full_tensor = lambda tensor: sizes["gathered"].append(tensor.numel()) or full_tensor(tensor)
    usual = {"batch_size": 4, "lr": 1e-3, "micro_batch_tokens": 24, "precision": "fp32", "evals": {"val": ROWS[:3]}}
    sy.train(folder, None, ROWS, **usual | settings)
    return sizes


def overlapping():
    """Lists, for one step, the all-reduces of DDP and the ends of the embedding's backward passes, in order."""
    model, events = tiny_model(dtype=torch.float32, intermediate_size=8192), []
    model.register_parameter("unused", torch.nn.Parameter(torch.ones(2, 2)))
    wrap = ddp.DistributedDataParallel

    def with_hook(*args, **kwargs):
        wrapped = wrap(*args, **kwargs)
        wrapped.register_comm_hook(None, lambda _, bucket: events.append("reduce") or allreduce_hook(None, bucket))
        return wrapped

    def note(module, _, output):
        if output.requires_grad:
            events.append("forward")
            output.register_hook(lambda _: events.append("backward"))

    ddp.DistributedDataParallel = with_hook
    model.model.embed_tokens.register_forward_hook(note)
    sy.train(
        model, tiny_tokenizer(), ROWS, max_steps=1, micro_batch_tokens=40, weight_decay=0.5, lr=0.1, precision="fp32"
    )
    return events[events.index("forward") :], model.unused.tolist()


def tokenising_calls(data, cache_folder):
    os.environ["STEELYARD_CACHE"] = str(cache_folder)
    calls, call = [], ExampleTokenizer.__call__
    ExampleTokenizer.__call__ = lambda self, texts: calls.extend(texts) or call(self, texts)
    cache._SMALLEST_CACHED_BYTES = 1
    loss = sy.train(tiny_model(dtype=torch.float32), tiny_tokenizer(), data, precision="fp32").metrics["loss"]
    return len(calls), loss


def in_a_folder_of_its_own(settings):
    """As on machines that share no disk, rank 1 does not see what rank 0 writes."""
    if os.environ["RANK"] == "1":
        is_dir = Path.is_dir
        Path.is_dir = lambda path: is_dir(path) and "checkpoints" not in path.parts
    trained("llama", settings)


def unusual_runs():
    """Returns the losses with a layer that is frozen after step 1, and with a shared one that is checkpointed."""
    settings = {"max_steps": 3, "batch_size": 4, "lr": 1e-3, "precision": "fp32"}
    frozen, shared = tiny_model(dtype=torch.float32), tiny_model(dtype=torch.float32)
    shared.model.layers[1].mlp = shared.model.layers[0].mlp
    shared.gradient_checkpointing_enable({"use_reentrant": True})
    runs = ((frozen, [lambda event: event.model.model.layers[0].requires_grad_(False)]), (shared, []))
    results = [sy.train(model, tiny_tokenizer(), ROWS, callbacks=callbacks, **settings) for model, callbacks in runs]
    return [line["grad_norm"] for result in results for line in result.history]


def split_by_rank(stream):
    with recording_warnings(warnings := []):
        rows = iter(ROWS[int(os.environ["RANK"]) :: 2])
        sy.train(tiny_model(dtype=torch.float32), tiny_tokenizer(), rows, stream=stream, max_steps=1)
    return " ".join(warnings)


def sharded_without_the_tree():
    """Trains a model whose check of the prefix tree ends with an exception in the middle of a forward pass."""

    def refuse_the_tree(module, args, kwargs):
        assert isinstance(kwargs["attention_mask"], torch.Tensor | None)

    model = tiny_model(dtype=torch.float32)
    model.model.layers[1].self_attn.register_forward_pre_hook(refuse_the_tree, with_kwargs=True)
    result = sy.train(model, tiny_tokenizer(), ROWS, max_steps=2, lr=1e-3, parallel="fsdp", precision="fp32")
    return [line[name] for line in result.history for name in ("loss", "grad_norm")]
