"""One set gives the loss beside the metrics of generation or of classes."""

import json

import pytest

import steelyard as sy

ROWS = [{"prompt": "the cat" + " is" * n, "completion": " good" * n, "part": n % 2} for n in (1, 2, 3, 4)]
SHORT = {"max_new_tokens": 3}


@pytest.mark.parametrize("settings", [{}, {"group_by": "part"}, {"eval_sample": 2}])
def test_it_equals_two_sets(settings, model, tokenizer, tmp_path):
    rows = [*ROWS, {"prompt": "one", "completion": " bad", "negative": True, "part": 0}]
    both = sy.evaluate(model, tokenizer, {"a": rows}, metrics="rouge,loss", out=tmp_path, **SHORT, **settings)
    generated = sy.evaluate(model, tokenizer, {"a": rows}, metrics="rouge", **SHORT, **settings)
    assert both == pytest.approx(generated | sy.evaluate(model, tokenizer, {"a": rows}, metrics="loss", **settings))
    written = [json.loads(line) for line in (tmp_path / "a.results.jsonl").read_text().splitlines()]
    for row in written:
        given = {name: row[name] for name in ("prompt", "completion", "negative") if name in row}
        assert row["loss"] == pytest.approx(sy.loss(model, sy.encode([given], tokenizer)).item(), rel=1e-5)
        assert "prediction" in row


@pytest.mark.parametrize(
    ("answers", "settings"),
    [
        (lambda text: {"summary": text.strip()}, {"reference_column": "summary"}),
        (lambda text: {"references": [text.strip(), "one"]}, {}),
        (lambda text: {"completion": [text, "one"]}, {}),
    ],
)
def test_the_first_reference_is_scored(answers, settings, model, tokenizer):
    rows = [{"prompt": row["prompt"], **answers(row["completion"])} for row in ROWS]
    both = sy.evaluate(model, tokenizer, {"a": rows}, metrics=["loss", "rouge"], **SHORT, **settings)
    assert both["a/loss"] == pytest.approx(sy.evaluate(model, tokenizer, {"a": ROWS})["a/loss"])


def test_classes_and_the_loss_of_their_labels(model, tokenizer):
    rows = [{"q": "one", "label": "good"}, {"q": "two", "label": "bad"}]
    task = {"prompt": "{q}", "label_column": "label"}
    both = sy.evaluate(model, tokenizer, {"a": rows}, metrics="loss", **task)
    assert both["a/acc"] == sy.evaluate(model, tokenizer, {"a": rows}, **task)["a/acc"]
    assert both["a/loss"] == pytest.approx(sy.loss(model, sy.encode(rows, tokenizer, **task)).item(), rel=1e-5)


@pytest.mark.parametrize("best", ["val/loss", "val/rougeL", "holdout/loss"])
@pytest.mark.partly_slow(quick=1)
def test_either_picks_the_best_model(best, model, tokenizer, tmp_path):
    settings = {"metrics": "rouge", "holdout": 0.25, "epochs": 4, "lr": 3e-2, "best_metric": best, **SHORT}
    result = sy.train(model, tokenizer, ROWS, evals={"val": ROWS}, out=tmp_path, **settings)
    sign = -1 if "rouge" in best else 1  # so that lower is better
    values = [sign * line[best] for line in result.history]
    assert result.best_step == values.index(min(values)) > 0
    assert f"{best.partition('/')[0]}/rougeL" in result.metrics


def test_a_metric_with_the_wrong_signature_fails_before_any_forward_pass(model, tokenizer):
    model.register_forward_pre_hook(lambda *_: pytest.fail("The model ran"))
    with pytest.raises(sy.SteelyardError, match=r"must be a function of \(predictions, references\)"):
        sy.train(model, tokenizer, ROWS, evals={"val": ROWS}, metrics=["loss", lambda eval_prediction: 0])


def test_a_row_with_a_completion_still_gets_the_shared_prompt(model, tokenizer):
    rows = [{"q": row["prompt"], "completion": row["completion"]} for row in ROWS]
    templated = sy.evaluate(model, tokenizer, {"a": rows}, prompt="{q}", completion="{answer}")
    assert templated == sy.evaluate(model, tokenizer, {"a": ROWS})
