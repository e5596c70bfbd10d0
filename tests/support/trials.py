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


def _row(number):
    pair = number // 2  # Each pair of rows has the same prompt.
    return {
        "prompt": f"{pair} " + " ".join(WORDS[: 1 + pair % 5]),
        "completion": f" {WORDS[number % 6]}" * (1 + number % 4),
        "negative": number % 6 == 1,
    }


ROWS = [_row(number) for number in range(13)]


def lines_of(out):
    """Returns the lines of a run's `metrics.jsonl`, without the timings."""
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
    """Runs the command, and kills it when the tensors of checkpoint number `count` are half written."""
    write = checkpoint_files.write_tensors
    saves = itertools.count(1)

    def write_half(tensors, folder, ranks):
        files = write(tensors, folder, ranks)
        if next(saves) == count:
            path = folder / min(files)
            os.truncate(path, path.stat().st_size // 2)
            os.kill(os.getpid(), signal.SIGKILL)
        return files

    checkpoint_files.write_tensors = write_half
    steelyard(*arguments)


def with_file_limit(size, *arguments):
    import resource

    resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))
    steelyard(*arguments)


def signalled(signal_number, in_evaluation, out, family="gpt2"):
    """Sends itself the signal in step 3, or in the evaluation after it. With signal 0, it trains to the end."""
    model = tiny_model(family, torch.float32)
    evaluations = 0  # The first one comes before step 1.
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background job would ignore SIGINT.

    def evaluator(*_):
        nonlocal evaluations
        evaluations += 1
        if signal_number and in_evaluation and evaluations == 4:
            os.kill(os.getpid(), signal_number)
            time.sleep(600)
        return 1.0

    def in_step(module, *_):
        is_step_3 = module.training and evaluations == 3
        if signal_number and not in_evaluation and is_step_3 and os.environ.get("RANK") != "0":
            os.kill(os.getpid(), signal_number)

    model.register_forward_pre_hook(in_step)
    settings = {"max_steps": 6, "batch_size": 4, "eval_every": 1, "resume": True, "micro_batch_tokens": 4000}
    settings |= {"precision": "fp32"}
    try:
        sy.train(model, tiny_tokenizer(), ROWS, evals={"own": evaluator, "val": ROWS}, out=out, **settings)
    except KeyboardInterrupt:
        raise SystemExit(130) from None


def under_memory_cap(spare_bytes, work):
    """Generates, scores or trains with only `spare_bytes` of memory left. With 0 there is no limit."""
    import resource

    # With a wide layer, the activations take much more memory than the weights.
    model = tiny_model(dtype=torch.float32, intermediate_size=8192, num_hidden_layers=1)
    tokenizer = tiny_tokenizer()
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
    history = sy.train(model, tokenizer, rows, max_steps=2, **settings).history
    return [(line["loss"], line["grad_norm"]) for line in history]


def trained(family, settings):
    """Trains on 13 rows in steps of 4. That leaves one row for the last step, so a second process gets none."""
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

    result = sy.train(tiny_model(dtype=torch.float32), tiny_tokenizer(), ROWS, max_steps=4, callbacks=stop)
    return result.metrics["step"]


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
        # When the backward pass reaches the first layer, the last layer's gradients are already being reduced.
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
        resident_pages = int(Path("/proc/self/statm").read_text().split()[1])
        return resident_pages * os.sysconf("SC_PAGE_SIZE") / 1e6

    evals = {"val": ROWS, "text": {"data": ROWS[2:5], "metrics": "rouge", "max_new_tokens": 4}, "memory": megabytes}
    settings = {"max_steps": steps, "batch_size": 4, "eval_every": steps // 40, "progress": False}
    settings["precision"] = "fp32"  # in bf16, oneDNN's cache of kernels grows until it reaches its own limit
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
    rows = counted_rows()
    settings = {"stream": True, "shuffle_buffer": 5, "max_steps": 6, "save_every": 3}
    settings |= {"batch_size": 4, "lr": 1e-3, "precision": "fp32", "resume": True, "lora": 2}
    sy.train(tiny_model(dtype=torch.float32), tiny_tokenizer(), rows, out=out, parallel=parallel, **settings)
    return next(rows)["id"]


def train_from_folder(folder, settings, environment=None):
    """Trains a saved model. Returns the share of its layers that was read whole, and the sizes of what was gathered."""
    os.environ.update(environment or {})
    sizes = {"loaded": 0, "gathered": []}
    shard = fsdp.shard
    full_tensor = fsdp.full_tensor

    def counting_shard(model, *args):
        loaded = 0
        total = 0
        for name, parameter in model.named_parameters():
            if "lora" not in name and re.search(r"\.(layers|block)\.", name):
                total += parameter.numel()
                if not is_placeholder(parameter):
                    loaded += parameter.numel()
        sizes["loaded"] = loaded / total
        shard(model, *args)

    def counting_full_tensor(tensor):
        sizes["gathered"].append(tensor.numel())
        return full_tensor(tensor)

    fsdp.shard = counting_shard
    fsdp.full_tensor = counting_full_tensor
    usual = {"batch_size": 4, "lr": 1e-3, "micro_batch_tokens": 24, "precision": "fp32", "evals": {"val": ROWS[:3]}}
    sy.train(folder, None, ROWS, **usual | settings)
    return sizes


def overlapping():
    """Lists, for one step, the all-reduces of DDP and the ends of the embedding's backward passes, in order."""
    model = tiny_model(dtype=torch.float32, intermediate_size=8192)
    events = []
    model.register_parameter("unused", torch.nn.Parameter(torch.ones(2, 2)))
    wrap = ddp.DistributedDataParallel

    def recording_reduce(_, bucket):
        events.append("reduce")
        return allreduce_hook(None, bucket)

    def with_hook(*args, **kwargs):
        wrapped = wrap(*args, **kwargs)
        wrapped.register_comm_hook(None, recording_reduce)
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
    tokenised = []
    tokenise = ExampleTokenizer.__call__

    def recording(self, texts):
        tokenised.extend(texts)
        return tokenise(self, texts)

    ExampleTokenizer.__call__ = recording
    cache._SMALLEST_CACHED_BYTES = 1
    loss = sy.train(tiny_model(dtype=torch.float32), tiny_tokenizer(), data, precision="fp32").metrics["loss"]
    return len(tokenised), loss


def in_a_folder_of_its_own(settings):
    """As on machines that share no disk, rank 1 does not see what rank 0 writes."""
    if os.environ["RANK"] == "1":
        is_dir = Path.is_dir
        Path.is_dir = lambda path: is_dir(path) and "checkpoints" not in path.parts
    trained("llama", settings)


def unusual_runs():
    """Returns the gradient norms of two runs. One freezes a layer after step 1, and one checkpoints a shared MLP."""
    settings = {"max_steps": 3, "batch_size": 4, "lr": 1e-3, "precision": "fp32"}
    frozen = tiny_model(dtype=torch.float32)
    shared = tiny_model(dtype=torch.float32)
    shared.model.layers[1].mlp = shared.model.layers[0].mlp
    shared.gradient_checkpointing_enable({"use_reentrant": True})

    def freeze_first_layer(event):
        return event.model.model.layers[0].requires_grad_(False)

    norms = []
    for model, callbacks in ((frozen, [freeze_first_layer]), (shared, [])):
        history = sy.train(model, tiny_tokenizer(), ROWS, callbacks=callbacks, **settings).history
        norms += [line["grad_norm"] for line in history]
    return norms


def split_by_rank(stream):
    warnings = []
    with recording_warnings(warnings):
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
    values = []
    for line in result.history:
        values += [line["loss"], line["grad_norm"]]
    return values
