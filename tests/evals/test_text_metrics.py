"""ROUGE, BLEU, chrF and exact match, compared with rouge_score and sacrebleu where they have the metric."""

import random
import subprocess
import sys
import unicodedata

import numpy as np
import pytest
import sacrebleu
from rouge_score.rouge_scorer import RougeScorer
from rouge_score.tokenizers import DefaultTokenizer

from steelyard.errors import SteelyardError
from steelyard.evals.text.metrics import text_metric
from steelyard.evals.text.rouge import ROUGE_NAMES, rouge
from steelyard.evals.text.tokenize import sentences, words
from steelyard.settings.base import parse
from steelyard.settings.evaluation import MetricSettings

ENGLISH = (
    "the The a cat cats running runs ran was generously generous it’s “quoted” well-known state—of 3.14 1,000 50% "
    "$5 x² ½ ± µm ℓ2 snake_case U.S. e.g. end. Why? … ™ 1️⃣ 👍 (ours) GPT-2 1990s soft\xadly"
)
# Two sentences in each script.
SCRIPTS = {
    "Hindi": ("बिल्ली चटाई पर बैठी।", "कुत्ता बाहर दौड़ता है।"),
    "Chinese": ("猫坐在垫子上。", "狗跑过了公园。"),
    "Japanese": ("猫がマットに座った。", "犬はコーヒーを飲む。"),
    "Thai": ("แมวนั่งบนเสื่อ", "สุนัขวิ่งในสวน"),
    "Russian": ("Чёрный кот сидит.", "Собака бежит домой."),
    "Arabic": ("هل جلست القطة؟", "يركض الكلب بسرعة."),
    "Korean": ("고양이가 매트에 앉았다.", "개는 공원에서 달린다."),
    "Vietnamese": ("Mèo ngồi đây.", "Chó chạy rồi."),
}
GSM8K = r"#### (-?[\d,.]+)"


def english_rows(seed, count=40):
    """Returns predictions, each with one to three reference texts. A small vocabulary makes many tied subsequences."""
    rng = random.Random(seed)
    vocabulary = rng.sample(ENGLISH.split(), 4 + 5 * seed)

    def text():
        lines = []
        for _ in range(rng.randint(2, 4)):
            line = rng.choices(vocabulary, k=rng.randint(1, 12))
            lines.append(" ".join(line))
        return "\n".join(lines)

    predictions = [""] + [text() for _ in range(count - 1)]
    reference_texts = []
    for _ in range(count):
        reference_texts.append([text() for _ in range(rng.randint(1, 3))])
    return predictions, reference_texts


def stats_of(metric, predictions, reference_texts):
    stats = np.array([metric.stats(*row) for row in zip(predictions, reference_texts, strict=True)])
    assert stats.shape == (len(predictions), metric.size)
    return stats


@pytest.mark.parametrize("seed", range(7))
def test_rouge_equals_rouge_score_on_english(seed):
    scorer = RougeScorer(ROUGE_NAMES, tokenizer=DefaultTokenizer(use_stemmer=True))
    predictions, reference_texts = english_rows(seed)
    expected = [scorer.score_multi(texts, text) for text, texts in zip(predictions, reference_texts, strict=True)]
    metric = text_metric("rouge", reference_texts)
    stats = stats_of(metric, predictions, reference_texts)
    for row, scores in zip(stats, expected, strict=True):
        assert metric.row_results(row) == pytest.approx({name: scores[name].fmeasure for name in ROUGE_NAMES})
    columns = {name: np.array([scores[name].fmeasure for scores in expected]) for name in ROUGE_NAMES}
    means = {name: column.mean() for name, column in columns.items()}
    errors = {f"{name}_stderr": column.std(ddof=1) / len(column) ** 0.5 for name, column in columns.items()}
    assert rouge(predictions, reference_texts) == pytest.approx(means)
    assert metric.metrics(stats.sum(axis=0)) == pytest.approx(means | errors)


def test_english_words_are_rouge_scores():
    assert words(ENGLISH) == DefaultTokenizer(use_stemmer=True).tokenize(ENGLISH)


@pytest.mark.parametrize("script", SCRIPTS)
def test_rouge_handles_every_script(script):
    first, second = SCRIPTS[script]
    assert rouge([first], [first]) == dict.fromkeys(ROUGE_NAMES, 1.0)
    assert rouge([unicodedata.normalize("NFD", first)], [first]) == dict.fromkeys(ROUGE_NAMES, 1.0)
    assert max(rouge([first], [second]).values()) < 0.5
    swapped = rouge([f"{first} {second}"], [f"{second} {first}"])
    assert swapped["rougeL"] < 0.7
    assert swapped["rougeLsum"] == 1.0


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("किताब कातिब", ["किताब", "कातिब"]),
        ("นั่ง", ["นั่", "ง"]),
        ("用GPT写２０个", ["用", "gpt", "写", "20", "个"]),
        ("ｺｰﾋｰ", ["コ", "ー", "ヒ", "ー"]),
        ("Naïve β-VAE models", ["naïve", "β", "vae", "model"]),
        ("می\u200cروم كت\u0640اب", ["میروم", "كتاب"]),
        ("İyi", ["iyi"]),
        ("ﬁnding", ["find"]),
    ],
)
def test_words(text, expected):
    assert words(text) == expected


@pytest.mark.parametrize("gap", [" ", "\n"])
def test_two_sentences_swapped(gap):
    scores = rouge([f"The cat sat.{gap}A dog ran.\n"], [f"A dog ran.{gap}The cat sat."])
    assert (scores["rougeL"], scores["rougeLsum"]) == (0.5, 1.0)


@pytest.mark.parametrize(
    "marked",
    [
        "Dr. Lee paid 3.50 in the U.S. today. |J. Doe did not!",
        "See Fig. 2, e.g. the top. |He said no. |So did I. |Why?",
        "Lee et al. (2019) use cats, etc. and dogs, etc. |They stop.",
        "“It works.” |Then... it stops. |see example.com first",
        "the cat sat . |the dog ran .",
        "猫坐着。|狗跑了!|值是３．５。",
        "Это было в 1990 г. в Москве. |Да.",
    ],
)
def test_sentences(marked):
    assert sentences(marked.replace("|", "")) == marked.split("|")


def test_line_breaks_overrule_full_stops():
    assert sentences("One. Two\nthree.") == ["One. Two", "three."]


def test_rouge_takes_any_sequence_and_scores_no_words_as_zero():
    assert rouge(np.array(["a b", "", "?"]), ("a b", np.array(["a"]), "?"))["rouge1"] == pytest.approx(1 / 3)


@pytest.mark.parametrize(
    ("predictions", "references", "message"),
    [
        (["a"], ["a", "b"], "1 prediction and 2 references"),
        ("ab", ["a", "b"], "`predictions` is one string"),
        (["a"], "a", "`references` is one string"),
        (None, ["a"], "`predictions` is None"),
        (["a"], {"a": "b"}, "`references` is of type dict"),
        ([], [], "`predictions` is empty"),
        (["a", None], ["a", "b"], r"`predictions\[1\]` is None"),
        ([[1, 2]], ["a"], r"`predictions\[0\]` is of type list.*decode"),
        (["a"], [None], r"`references\[0\]` is None"),
        (["a"], [["a", None]], r"`references\[0\]\[1\]` is None"),
        (["a"], [[]], r"`references\[0\]` holds no reference"),
    ],
)
def test_rouge_refuses_bad_input(predictions, references, message):
    with pytest.raises(SteelyardError, match=message):
        rouge(predictions, references)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("name", ["bleu", "chrf"])
def test_corpus_scores_equal_sacrebleu(name, seed):
    predictions, reference_texts = english_rows(seed, count=15)
    metric = text_metric(name, reference_texts)
    stats = stats_of(metric, predictions, reference_texts)
    # sacrebleu takes a list of the first reference texts, a list of the second, and so on, with None for a gap.
    padded = [[*texts, None, None] for texts in reference_texts]
    for rows in (list(range(15)), random.Random(seed).choices(range(15), k=15)):
        streams = [[padded[row][i] for row in rows] for i in range(3)]
        expected = getattr(sacrebleu, f"corpus_{name}")([predictions[row] for row in rows], streams)
        assert metric.metrics(stats[rows].sum(axis=0)) == pytest.approx({name: expected.score / 100})
    for row, prediction, texts in zip(stats, predictions, reference_texts, strict=True):
        expected = getattr(sacrebleu, f"sentence_{name}")(prediction, texts)
        assert metric.row_results(row) == pytest.approx({name: expected.score / 100})


@pytest.mark.parametrize(
    ("reference_text", "tokenizer"),
    [
        ("我们用 Python 写了一个程序。", "zh"),
        ("私は Python でプログラムを書いた。", "char"),
        ("แมวนั่งบนเสื่อ", "char"),
        ("The sign 猫 means a cat in Chinese.", "13a"),
        ("बिल्ली चटाई पर बैठी है और सोती है।", "13a"),
    ],
)
def test_references_choose_bleus_tokenizer(reference_text, tokenizer):
    metric = text_metric("bleu", [[reference_text]])
    prediction = reference_text[:-3]
    expected = sacrebleu.corpus_bleu([prediction], [[reference_text]], tokenize=tokenizer).score / 100
    assert expected > 0
    assert metric.metrics(np.array(metric.stats(prediction, [reference_text]))) == pytest.approx({"bleu": expected})


@pytest.mark.parametrize(
    ("prediction", "reference_texts", "pattern", "right"),
    [
        (" Paris\n", ["Rome", "Paris"], None, True),
        ("paris", ["Paris"], None, False),
        ("cafe\u0301", ["café"], None, True),
        ("18.0", ["18"], None, True),
        ("1,2", ["12"], None, False),
        ("$1,250.50", ["1250.5"], None, True),
        ("7", ["€ 7.00"], None, True),
        ("-£3", ["£-3.0"], None, True),
        ("\\$12", ["12"], None, True),
        ("It costs ₹40.", ["40"], r"[₹0-9.,]{2,}", True),
        ("-$3", ["3"], None, False),
        ("-$-3", ["3"], None, False),
        ("$8", ["€8"], None, False),
        ("$HOME", ["HOME"], None, False),
        ("12345678901234567891", ["12345678901234567890"], None, False),
        ("#### 3 no, #### 1,000", ["so #### 1000"], GSM8K, True),
        ("#### 1000 no, #### 3", ["so #### 1000"], GSM8K, False),
        ("#### 18.", ["#### 18.0"], GSM8K, True),
        ("#### 2.50.", [" 2.5 "], GSM8K, True),
        ("#### -18", ["#### 18"], GSM8K, False),
        ("18", ["18"], GSM8K, False),
        ("3 or 7 eggs", ["7"], r"\d*", True),
        ("Answer: B", ["(B)"], r"\((\w)\)|Answer: (\w)", True),
    ],
)
def test_exact_match(prediction, reference_texts, pattern, right):
    metric = text_metric("exact_match", [reference_texts], pattern)
    assert metric.row_results(np.array(metric.stats(prediction, reference_texts))) == {"exact_match": float(right)}


def test_exact_match_has_a_standard_error():
    metric = text_metric("exact_match", [["a"], ["b"], []])
    sums = stats_of(metric, ["a", "a", "a"], [["a"], ["b"], []]).sum(axis=0)
    assert metric.metrics(sums) == {"exact_match": 0.5, "exact_match_stderr": 0.5}


@pytest.mark.parametrize("name", ["rouge", "bleu", "chrf", "exact_match"])
def test_a_row_without_a_reference_has_no_metrics(name):
    metric = text_metric(name, [[]])
    (stats,) = stats_of(metric, ["a"], [[]])
    assert not stats.any()
    assert metric.metrics(stats) == metric.row_results(stats) == {}


def test_bad_names_and_patterns():
    with pytest.raises(SteelyardError, match="some of rouge, bleu"):
        parse(MetricSettings, {"metrics": "blue"})
    with pytest.raises(SteelyardError, match="a regular expression"):
        parse(MetricSettings, {"answer_pattern": "("})


def test_imports_are_light_and_the_root_logger_is_left_alone():
    script = """
import logging, sys
from steelyard.evals.text.metrics import text_metric
assert not {"torch", "transformers", "rouge_score", "sacrebleu", "nltk"} & set(sys.modules)
sys.modules.update(scipy=None, sklearn=None)  # nltk spends seconds on them and works without
for name in ("rouge", "bleu", "chrf"):
    text_metric(name, [["cats sat"]]).stats("cats sat", ["cats sat"])
assert not logging.root.handlers and logging.root.level == logging.WARNING
assert not {"torch", "transformers"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)
