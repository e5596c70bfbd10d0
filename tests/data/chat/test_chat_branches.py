"""Chats that become branches: what is trained, in which step, and how a long one is cut."""

import json
import random
import re
import shutil

import pytest
import torch
import yaml
from sample_chats import TOOLS, call, needs_trl_templates, reply, result, system, tokenizer_under, trained, user
from tiny import assert_same_gradients, dense_loss, gradients, tiny_model
from tiny_tokenizers import runs

import steelyard as sy
from steelyard.data.chat.branches import Brancher
from steelyard.data.chat.long_chats import cut_into_segments
from steelyard.data.chat.messages import Conversation, parse_messages
from steelyard.data.chat.rendering import Renderer
from steelyard.data.chat.turns import TurnFinder
from steelyard.data.rows.fields import RowWarnings
from steelyard.data.store.table import meta_of
from steelyard.data.weights.pieces import text_of
from steelyard.hf.feeding import TrainItems
from steelyard.settings.data import DataSettings
from steelyard.settings.training import TrainSettings
from steelyard.training.data.train_data import TrainData

pytestmark = needs_trl_templates
END = "<|im_end|>"
TWO_TURNS = [user("Q1"), reply("A1", "R1"), user("Q2"), reply("A2", "R2")]


def thought(reasoning, content):
    return f"<think>\n{reasoning}\n</think>\n\n{content}"


def chats(count):
    turns = [[m for t in range(1 + n % 3) for m in (user(f"Q{n}.{t}"), reply("A", f"R{t}"))] for n in range(count)]
    return [{"messages": messages, "id": n} for n, messages in enumerate(turns)]


def test_turns_share_a_branch_until_the_template_drops_their_reasoning():
    messages = [user("Q1"), reply("", "R0", [call()]), result("6"), *TWO_TURNS[1:], user("Thanks")]
    tokenizer = tokenizer_under("qwen3")
    examples = sy.encode([{"messages": messages}], tokenizer)
    assert [e.tokens for e in examples] == [tokenizer.apply_chat_template(messages[:n]).input_ids for n in (4, 6)]
    assert [len(branch) for branch in trained(messages, "qwen3")] == [2, 1]
    assert len(trained(messages, "qwen2_5")) == 1


def test_the_setting_keeps_one_rendering(caplog):
    assert trained(TWO_TURNS, "qwen3", chat_branches=False) == [[(f"A1{END}", 1), (thought("R2", f"A2{END}"), 1)]]
    assert "leave chat_branches on" in caplog.text


@pytest.mark.parametrize(
    "template", ["qwen3", "qwen3_8", "deepseek_r1_distill", "deepseek_r1_distill_v2", "olmo3_think"]
)
def test_reasoning_in_the_content_is_trained_on_every_turn(template):
    messages = [user("Q1"), reply(thought("R1", "A1")), user("Q2"), reply(thought("R2", "A2"))]
    text = "".join(run for branch in trained(messages, template) for run, _ in branch)
    assert re.findall(r"[RAQ]\d|</think>", text) == ["R1", "</think>", "A1", "R2", "</think>", "A2"]


def test_reasoning_that_the_prompt_leaves_no_room_for_is_reported(caplog):
    trained(TWO_TURNS, "qwen3", chat_template_kwargs={"enable_thinking": False})
    assert "leaves no room" in caplog.text


def test_the_prompt_and_weighted_questions_are_trained_once():
    tokenizer = tokenizer_under("qwen3")
    messages = [system("S"), *TWO_TURNS[:2], user("Q2", weight=3), TWO_TURNS[3], user("Q3")]
    found = [
        run for e in sy.encode([{"messages": messages}], tokenizer, prompt_weight=0.5) for run in runs(e, tokenizer)
    ]
    weights = [(word, weight) for text, weight in found for word in re.findall(r"S|[QRA]\d", text) if weight]
    assert weights == [("S", 0.5), ("Q1", 0.5), ("R1", 1), ("A1", 1), ("Q2", 3), ("R2", 1), ("A2", 1), ("Q3", 0.5)]


def test_a_bad_chat_is_negative_in_its_last_reply_alone():
    assert trained(TWO_TURNS, "qwen3", {"label": False}) == [[("R2", -1), ("A2", -1)]]


def test_the_turns_that_a_pair_of_traces_shares_are_its_prompt():
    tokenizer = tokenizer_under("qwen3")
    rejected = [*TWO_TURNS[1:3], reply("A3", "R2")]
    examples = sy.encode([{"prompt": TWO_TURNS[:1], "chosen": TWO_TURNS[1:], "rejected": rejected}], tokenizer)
    assert [[run for run in runs(e, tokenizer) if run[1] < 0] for e in examples] == [[], [("3", -1)]]


def test_loss_and_gradients_are_those_of_an_example_for_each_turn():
    tokenizer = tokenizer_under("qwen3")
    model = tiny_model()
    expected = []
    for stop in (2, 4):
        whole = tokenizer.apply_chat_template(TWO_TURNS[:stop]).input_ids[:-1]
        prompt = tokenizer.apply_chat_template(TWO_TURNS[: stop - 1], add_generation_prompt=True).input_ids
        expected.append(sy.Example(whole, [0] * len(prompt) + [1] * (len(whole) - len(prompt))))
    actual = sy.loss(model, sy.encode([{"messages": TWO_TURNS}], tokenizer))
    dense = dense_loss(model, expected)
    assert actual.item() == pytest.approx(dense.item(), rel=1e-6)
    assert_same_gradients(gradients(model, actual), gradients(model, dense), 1e-5)


@pytest.mark.parametrize("negatives", ["tokens", "contrast"])
def test_a_chats_branches_stay_in_one_step_and_on_one_side_of_a_holdout(negatives):
    bad = [{"messages": [user(f"Q{n}.0"), reply("B", "R0", negative=True)], "id": n} for n in range(0, 20, 2)]
    rows = chats(20) + bad * (negatives == "contrast")
    settings = TrainSettings(batch_size=4, holdout=0.25, negatives=negatives)
    data = TrainData(rows, None, tokenizer_under("qwen3"), None, settings)
    steps = [data.steps.step(number) for number in range(1, data.steps_per_epoch + 1)]
    ids = [{int(step.place(i).split()[1]) for i in range(len(step.examples))} for step in steps]
    held = data.eval_sets[0].evaluator.examples
    held_ids = {meta_of(held, index)["id"] for index in range(len(held))}
    assert sorted([*held_ids, *(n for step in ids for n in step if n < 20)]) == list(range(20))
    assert [len(step.examples) for step in steps] == [sum(1 + n % 3 if n < 20 else 1 for n in step) for step in ids]
    if negatives == "tokens":
        assert list(map(len, ids)) == [4, 4, 4, 3]


def test_a_trainer_draws_whole_chats():
    items = TrainItems(chats(4), tokenizer_under("qwen3"), None, TrainSettings())
    assert [len(items[index]["examples"]) for index in range(len(items))] == [1, 2, 3, 1]


def test_a_run_that_began_without_branches_resumes_without_them(tmp_path):
    def train(out, **settings):
        model = tiny_model(dtype=torch.float32)
        settings |= {"out": tmp_path / out, "batch_size": 2, "save_every": 1, "keep_checkpoints": 9, "progress": False}
        return [line["loss"] for line in sy.train(model, tokenizer_under("qwen3"), chats(6), **settings).history]

    single = train("a", chat_branches=False)
    config = tmp_path / "a" / "config.yaml"
    assert train("b") != single
    config.write_text(
        yaml.safe_dump({k: v for k, v in yaml.safe_load(config.read_text()).items() if k != "chat_branches"})
    )
    for _ in range(2):  # the second time, by what the first has recorded
        for name in ("model", "checkpoints/step-000003", "checkpoints/step-000002"):
            shutil.rmtree(tmp_path / "a" / name)
        assert train("a", resume=True) == single
    with pytest.raises(sy.SteelyardError, match="train has changed"):
        train("a", resume=True, chat_branches=True)


def test_glm_learns_to_stop_after_a_reply_and_after_a_call(model):
    tokenizer = tokenizer_under("glm4moe")
    rows = [{"messages": [user("Q"), reply("A")]}, {"messages": [user("Q"), reply(calls=[call()])]}]
    assert [runs(e, tokenizer)[-1][0].rpartition("<")[2] for e in sy.encode(rows, tokenizer)] == [
        "|user|>",
        "|observation|>",
    ]
    sy.train(model, tokenizer, rows, progress=False)
    assert {"<|user|>", "<|observation|>"} <= set(tokenizer.convert_ids_to_tokens(model.generation_config.eos_token_id))


def trace(steps, output="x" * 60):
    calls = [m for n in range(steps) for m in (reply("", f"R{n}.", [call(day=n)]), result(f"{n}:{output}!"))]
    return {"messages": [system("POLICY"), user("TASK"), *calls, reply("Done", "Rend.")], "tools": TOOLS}


@pytest.mark.parametrize("template", ["qwen3", "gptoss", "llama3_1", "mistral_large_4"])
@pytest.mark.parametrize("output", ["x" * 60, "x" * 5000])
@pytest.mark.partly_slow(quick=3)
def test_a_long_trace_is_cut_at_turn_borders(template, output, caplog):
    tokenizer = tokenizer_under(template)
    limit = len(sy.encode([trace(0)], tokenizer)[0].tokens) + 500
    examples = sy.encode([trace(12, output)], tokenizer, max_length=limit)
    assert len(examples) > 2
    days = []
    for example in examples:
        text = tokenizer.decode(example.tokens)
        assert len(example.tokens) <= limit
        assert all(text.count(kept) == 1 for kept in ("POLICY", "TASK", "Tides"))
        assert len(output) > limit or len(re.findall(r"\d:x", text)) == text.count("x!")  # no output is cut
        for run, _ in filter(lambda run: run[1], runs(example, tokenizer)):
            days += re.findall(r'"day": (\d+)|Done', run)
            assert "R0." in run or '"day": 0' in run or re.search(r"\d:x", text.partition(run)[0])
    assert days == [*map(str, range(12)), ""]
    assert "cut at turn borders" in caplog.text
    assert ("shortened" in caplog.text) == (len(output) > limit)


def test_a_long_prompt_keeps_its_system_prompt_and_its_last_turns(tmp_path):
    tokenizer = tokenizer_under("qwen3")
    model = tiny_model(max_position_embeddings=1000)
    seen = []
    row = trace(12)
    settings = {"max_length": 900, "max_new_tokens": 1}
    sy.generate(model, tokenizer, ["a"], **settings)
    model.model.embed_tokens.register_forward_hook(lambda _, args, __: seen.append(args[0][0].tolist()))
    sy.generate(model, tokenizer, [row], **settings)
    kept = tokenizer.decode(seen[-1]).count("x!")
    expected = row["messages"][:2] + row["messages"][-1 - 2 * kept : -1]
    assert 0 < kept < 12
    assert seen[-1] == tokenizer.apply_chat_template(expected, TOOLS, add_generation_prompt=True).input_ids


@pytest.mark.parametrize("column", [{"reasoning_effort": "high"}, json.dumps({"reasoning_effort": "high"})])
def test_a_rows_template_arguments_go_over_the_settings(column):
    tokenizer = tokenizer_under("gptoss")
    messages = [user("Q"), reply("A")]
    shared = {"reasoning_effort": "low", "model_identity": "You are terse."}
    rows = [{"messages": messages}, {"messages": messages, "chat_template_kwargs": column}]
    expected = [
        tokenizer.apply_chat_template(messages, **shared | {"reasoning_effort": effort}) for effort in ("low", "high")
    ]
    assert [e.tokens for e in sy.encode(rows, tokenizer, chat_template_kwargs=shared)] == [
        e.input_ids for e in expected
    ]


@pytest.mark.parametrize("flag", ["enable_thinking=false", '{"enable_thinking": false}'])
def test_template_arguments_as_a_flag(flag, command, jsonl, tmp_path):
    tokenizer = tokenizer_under("qwen3")
    messages = [user("Q"), reply("A")]
    tiny_model().save_pretrained(tmp_path / "model")
    tokenizer.save_pretrained(tmp_path / "model")
    arguments = ["--model", tmp_path / "model", "--data", jsonl([messages]), "--json"]
    example = json.loads(command("inspect", *arguments, "--chat-template-kwargs", flag)[1])
    assert tokenizer.decode([t for t, w in zip(example["tokens"], example["weights"], strict=True) if w]) == f"A{END}"


def test_template_arguments_that_can_do_nothing_are_reported(caplog):
    trained(TWO_TURNS, "qwen3", chat_template_kwargs={"enable_thinkng": False})
    assert "never reads. Did you mean 'enable_thinking'?" in caplog.text
    sy.encode([{"text": "a b"}], tokenizer_under("qwen3"), chat_template_kwargs={"a": 1}, reasoning_weight=2)
    assert "since no row is a chat" in caplog.text
    assert "reasoning_weight has no effect" in caplog.text
    with pytest.raises(sy.SteelyardError, match="'tokenize', which is not a template variable"):
        trained(TWO_TURNS, "qwen3", chat_template_kwargs={"tokenize": True})


def test_a_segment_keeps_a_later_system_message():
    tokenizer = tokenizer_under("qwen2_5")
    exchange = [user("Q" * 20), reply("A")]
    examples = sy.encode([[system("OLD"), *exchange, system("NEW"), *exchange * 6]], tokenizer, max_length=260)
    assert len(examples) > 1
    assert all(re.search(r"(?s)OLD.*NEW", tokenizer.decode(example.tokens)) for example in examples[1:])


@pytest.fixture
def rendered(monkeypatch):
    """The number of messages in each chat that a template is given."""
    counts = []
    render = Renderer.__call__

    def counting(self, messages, *arguments, **options):
        counts.append(len(messages))
        return render(self, messages, *arguments, **options)

    monkeypatch.setattr(Renderer, "__call__", counting)
    return counts


@pytest.mark.parametrize(
    ("template", "output"),
    [("qwen3", "6"), ("gptoss", "6"), ("glm4moe", "6"), ("deepseekv3", "6"), ("qwen2_5", "6"), ("qwen3_coder", "")],
)
@pytest.mark.partly_slow(quick=2)
def test_the_messages_rendered_grow_in_proportion_to_a_trace(template, output, rendered):
    def cost(steps):
        calls = [m for n in range(steps) for m in (reply("", output and f"R{n}.", [call(day=n)]), result(output))]
        rendered.clear()
        assert len(sy.encode([[user("TASK"), *calls[:-1]]], tokenizer_under(template))) <= 2
        return sum(rendered)

    assert cost(160) < 5 * cost(40)  # to render the history for each turn would make that about 15


def varied_trace(seed):
    """Has several requests, and turns with and without reasoning, text and weights."""
    draw = random.Random(seed)
    messages = [system("POLICY"), user("TASK")]
    for n in range(45):
        reasoning = f"R{n}." if seed % 2 == 0 or n > 30 else None
        if n in (24, 36):
            messages += [reply(f"A{n}", reasoning), user(f"Q{n}", weight=0.25)]
        else:
            weight = draw.choice([1, 1, 1, 2, 0, -1])
            messages += [reply(draw.choice(["", " Wait "]), reasoning, [call(day=n)], weight=weight), result(f"{n}!")]
    return {"messages": [*messages, reply("Done")], "tools": TOOLS}


@pytest.mark.parametrize(
    ("template", "seed"), [("qwen3", 0), ("qwen2_5", 0), ("gptoss", 2), ("glm4moe", 1), ("gemma4", 2), ("qwen3_6", 3)]
)
@pytest.mark.partly_slow(quick=2)
def test_excerpts_give_what_the_whole_history_gives(template, seed, rendered, monkeypatch, caplog):
    def encoded():
        rendered.clear()
        caplog.clear()
        examples = sy.encode([varied_trace(seed)], tokenizer_under(template), prompt_weight=0.5, reasoning_weight=0.2)
        return list(examples), sorted(caplog.messages)

    with_excerpts = encoded()
    long_renderings = sum(count > 24 for count in rendered)
    monkeypatch.setattr(Renderer, "counts_messages", True)
    assert with_excerpts == encoded()
    assert long_renderings < sum(count > 24 for count in rendered)


@pytest.mark.parametrize(
    ("shows_reasoning", "header"),
    [
        ("loop.revindex < 40", ""),
        ("true", "{{ loop.index }}"),
        ("true", "{{ 'late' if loop.index > 41 }}"),
        ("messages | length % 43", ""),
        ("messages | length != 43", ""),
        ("loop.revindex < 20 or messages[-1].role != 'tool'", ""),
    ],
)
def test_a_template_that_looks_far_back_still_trains_each_turn_after_its_own_context(shows_reasoning, header):
    template = (
        "{% for m in messages %}<{{ m.role }}>{% if m.role == 'user' %}HEADER{% endif %}"
        # The first turn loses its reasoning at once, which keeps the chat from being rendered just once.
        "{% if m.thinking and (loop.last or (loop.index > 2 and (SHOWS))) %}<think>{{ m.thinking }}</think>{% endif %}"
        "{{ m.content }}</end>{% endfor %}{% if add_generation_prompt %}<assistant>{% endif %}"
    )
    template = template.replace("SHOWS", shows_reasoning).replace("HEADER", header)
    messages = [m for n in range(34) for m in (user(f"Q{n}"), reply("A", thinking=f"R{n}"))]
    messages[46] = result("6")
    tokenizer = tokenizer_under("qwen3")
    brancher = Brancher(TurnFinder(Renderer(tokenizer, template, None, {}), DataSettings()))
    turns = []
    for branch in brancher.branches(Conversation(parse_messages(messages, "m", RowWarnings())), RowWarnings()):
        turns += [text_of(branch[: index + 1]) for index, piece in enumerate(branch) if piece.role == "end"]
    options = {"chat_template": template, "tokenize": False, "add_generation_prompt": True}
    prompts = [tokenizer.apply_chat_template(messages[: 2 * n + 1], **options) for n in range(34)]
    assert turns == [f"{prompt}<think>R{n}</think>A</end>" for n, prompt in enumerate(prompts)]


@pytest.mark.parametrize(("row", "limit"), [(trace(150, "6"), 12_000), (varied_trace(0), 3000)])
@pytest.mark.slow
def test_segments_are_the_same_if_only_some_turns_are_measured(row, limit, rendered):
    brancher = Brancher(TurnFinder(Renderer(tokenizer_under("qwen3"), None, None, {}), DataSettings()))
    chat = Conversation(parse_messages(row["messages"], "messages", RowWarnings()))

    def length_of(segment):
        return len(text_of(brancher.last_turn(segment, RowWarnings())))

    def lengths_of(segment):
        return ((index, len(text_of(pieces))) for index, pieces in brancher.last_turns(segment))

    expected = cut_into_segments(chat, length_of, limit, RowWarnings())
    cost = sum(rendered)
    rendered.clear()
    assert len(expected) > 1
    assert cut_into_segments(chat, length_of, limit, RowWarnings(), lengths_of) == expected
    if len(chat.messages) > 300:
        assert sum(rendered) < cost * 2 / 3


def test_a_long_trace_whose_text_is_written_after_its_results():
    steps = [m for n in range(15) for m in (reply("", f"R{n}", [call(day=n)]), result("6"))]
    aside = [reply("Aside", "R", [call(day=15)], weight=0), result("6")]
    text = "".join(run for branch in trained([user("Q"), *steps, *aside], "gemma4") for run, _ in branch)
    assert re.findall(r"day:(\d+)", text) == [str(n) for n in range(15)]
