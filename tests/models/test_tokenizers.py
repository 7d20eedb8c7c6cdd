"""Tokenizers trained here go to GGUF metadata and back, and must give the tokens that they gave before."""

import io
import json
import random

import pytest

from pyquant.models.tokenizers import from_metadata, to_metadata

tokenizers = pytest.importorskip("tokenizers")
sentencepiece = pytest.importorskip("sentencepiece")
pre, normalizers = tokenizers.pre_tokenizers, tokenizers.normalizers

WORDS = "the cat sat on a mat and then ran off with that hat I'M don't café 12345 camelCase a: ... 猫"
TEXTS = [" the cat", "a:\n\n    1.", "  the   mat \n", "I'M 1234567 camelCase don't", "naïve 🦙", "\t\t"]
BLANKS = r"\s*[\r\n]+|\s+(?!\S)|\s+"
QWEN2 = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|" + BLANKS
LLAMA3 = QWEN2.replace(r"|\p{N}|", r"|\p{N}{1,3}|")
GPT4O = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+(?i:'s|'t|'re|'ve|'m|'ll|'d)?|"
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*(?i:'s|'t|'re|'ve|'m|'ll|'d)?|"
    r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|" + BLANKS
)
RANDOM = random.Random(0)
LINES = [" ".join(RANDOM.choices(WORDS.split(), k=9)) + RANDOM.choice(["", "\n\n    1."]) for _ in range(200)]


def by(pattern):
    split = pre.Split(tokenizers.Regex(pattern), "isolated")
    return pre.Sequence([split, pre.ByteLevel(add_prefix_space=False, use_regex=False)])


def train_bpe(splitter, **options):
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(**options))
    tokenizer.pre_tokenizer = splitter
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=330, initial_alphabet=pre.ByteLevel.alphabet(), special_tokens=["<s>"], show_progress=False
    )
    tokenizer.train_from_iterator(LINES, trainer)
    return tokenizer


def convert(folder, tokenizer=None, architecture="llama", size=400, settings=None, **options):
    if tokenizer:
        tokenizer.save(str(folder / "tokenizer.json"))
    if settings:
        (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return to_metadata(folder, {"vocab_size": size, "model_type": architecture}, architecture, **options)


def ids(tokenizer, texts=TEXTS):
    return [tokenizer.encode(text).ids for text in texts]


@pytest.mark.parametrize(
    ("name", "splitter", "options"),
    [
        ("gpt-2", pre.ByteLevel(add_prefix_space=False), {}),
        ("smollm", pre.Sequence([pre.Digits(True), pre.ByteLevel(add_prefix_space=False)]), {}),
        ("qwen2", by(QWEN2), {}),
        ("llama-bpe", by(LLAMA3), {"ignore_merges": True}),
        ("dbrx", by(LLAMA3), {}),
        ("gpt-4o", by(GPT4O), {"ignore_merges": True}),
    ],
)
def test_bpe_is_recognised_by_its_definition_whatever_tokens_were_added(tmp_path, name, splitter, options):
    tokenizer = train_bpe(splitter, **options)
    tokenizer.add_tokens(["<think>", "🦙", "<|end|>"])
    metadata, end = convert(tmp_path, tokenizer), tokenizer.get_vocab_size()
    assert metadata["tokenizer.ggml.pre"] == name
    assert metadata["tokenizer.ggml.tokens"][end - 1 : end + 1] == ["<|end|>", f"[PAD{end}]"]
    assert metadata["tokenizer.ggml.token_type"][end - 4 : end + 1] == [1, 4, 4, 3, 5]
    texts = [*TEXTS, "a<think> cat<s>"]
    assert ids(from_metadata(metadata), texts) == ids(tokenizer, texts)


def test_llama_3s_pre_tokenizer_adds_bos_unless_told_not_to(tmp_path):
    tokenizer = train_bpe(by(LLAMA3), ignore_merges=True)
    metadata = convert(tmp_path, tokenizer, settings={"bos_token": "<s>"})
    assert metadata.pop("tokenizer.ggml.add_bos_token") is False
    assert from_metadata(metadata).encode("cat").ids == [0, *tokenizer.encode("cat").ids]


def test_special_tokens_and_templates(tmp_path):
    tokenizer = train_bpe(by(QWEN2))
    tokenizer.add_special_tokens(["</s>"])
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    (tmp_path / "additional_chat_templates").mkdir()
    (tmp_path / "additional_chat_templates" / "tool use.jinja").write_text("{{ tools }}")
    (tmp_path / "chat_template.jinja").write_text("{{ 1 / 0 }}")
    metadata = convert(tmp_path, tokenizer, settings={"eos_token": {"content": "</s>"}})
    expected = {
        "tokenizer.ggml.bos_token_id": 0,
        "tokenizer.ggml.eos_token_id": tokenizer.token_to_id("</s>"),
        "tokenizer.ggml.add_bos_token": True,
        "tokenizer.chat_template": "{{ 1 / 0 }}",
        "tokenizer.chat_template.tool_use": "{{ tools }}",
        "tokenizer.chat_templates": ["tool_use"],
    }
    assert {key: metadata[key] for key in expected} == expected
    assert ids(from_metadata(metadata)) == ids(tokenizer)


def test_an_added_token_without_a_row_is_reported_and_an_ordinary_one_refused(tmp_path):
    tokenizer, notes = train_bpe(by(QWEN2)), []
    size = tokenizer.get_vocab_size()
    tokenizer.add_tokens(["<image>"])
    assert len(convert(tmp_path, tokenizer, size=size, note=notes.append)["tokenizer.ggml.tokens"]) == size
    assert len(notes) == 1 and "<image>" in notes[0]
    with pytest.raises(ValueError, match=f"the embedding has {size - 1} rows"):
        convert(tmp_path, size=size - 1)


def test_vocab_and_merges_from_before_tokenizer_json(tmp_path):
    tokenizer = train_bpe(pre.ByteLevel(add_prefix_space=False))
    tokenizer.model.save(str(tmp_path))
    assert ids(from_metadata(convert(tmp_path, architecture="gpt2"))) == ids(tokenizer)


@pytest.fixture(scope="module")
def proto():
    out = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter("\n".join(LINES).splitlines()),
        model_writer=out,
        model_type="bpe",
        vocab_size=350,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        allow_whitespace_only_pieces=True,
        minloglevel=2,
    )
    return out.getvalue()


def test_sentencepiece_gives_its_own_librarys_tokens(tmp_path, proto):
    (tmp_path / "tokenizer.model").write_bytes(proto)
    model = sentencepiece.SentencePieceProcessor(model_proto=proto, add_bos=True)
    metadata = convert(tmp_path, settings={"added_tokens_decoder": {"350": {"content": "▁x▁"}}})
    assert metadata["tokenizer.ggml.token_type"][:4] == [2, 3, 3, 6]
    assert metadata["tokenizer.ggml.tokens"][350:352] == [" x ", "[PAD351]"]
    tokenizer = from_metadata(metadata)
    assert ids(tokenizer, TEXTS + LINES) == model.encode(TEXTS + LINES)
    assert [tokenizer.decode(each) for each in ids(tokenizer)] == TEXTS


@pytest.mark.parametrize(
    ("architecture", "kind"), [("llama", "llama"), ("gemma3", "gpt2"), ("gemma4", "gemma4")]
)
def test_sentencepiece_from_tokenizer_json_alone(tmp_path, proto, architecture, kind):
    (tmp_path / "tokenizer.model").write_bytes(proto)
    original = from_metadata(convert(tmp_path, architecture=architecture, size=350))
    (tmp_path / "tokenizer.model").unlink()
    definition = json.loads(original.to_str().replace('"id":"bos"', '"id":"<s>"').replace('"bos":', '"<s>":'))
    (tmp_path / "tokenizer.json").write_text(json.dumps(definition))
    metadata = convert(tmp_path, architecture=architecture)
    assert metadata["tokenizer.ggml.model"] == kind
    assert ids(from_metadata(metadata), TEXTS + LINES) == ids(original, TEXTS + LINES)


@pytest.mark.parametrize("lowercase", [True, False])
def test_wordpiece(tmp_path, lowercase):
    tokenizer = tokenizers.BertWordPieceTokenizer(lowercase=lowercase)
    tokenizer.train_from_iterator(LINES, vocab_size=90, show_progress=False)
    tokenizer = tokenizers.BertWordPieceTokenizer(tokenizer.get_vocab(), lowercase=lowercase)
    settings = {"cls_token": "[CLS]", "sep_token": "[SEP]", "unk_token": "[UNK]"}
    metadata = convert(tmp_path, tokenizer, "bert", settings=settings)
    assert {"▁a", "a", "[CLS]"} <= set(metadata["tokenizer.ggml.tokens"])
    assert ids(from_metadata(metadata)) == ids(tokenizer)


@pytest.mark.parametrize(
    ("stage", "value", "message"),
    [
        ("pre_tokenizer", by(r"\w+"), "no pre-tokenizer that splits"),
        ("pre_tokenizer", pre.ByteLevel(add_prefix_space=True), "cannot reproduce the pre-tokenizer"),
        ("pre_tokenizer", pre.Whitespace(), "neither works on bytes"),
        ("normalizer", normalizers.Lowercase(), "normalizer Lowercase"),
        ("model", tokenizers.models.Unigram([("a", 0.0)]), "Unigram"),
    ],
)
def test_what_llama_cpp_cannot_reproduce_is_refused(tmp_path, stage, value, message):
    tokenizer = train_bpe(by(QWEN2))
    setattr(tokenizer, stage, value)
    with pytest.raises(ValueError, match=message):
        convert(tmp_path, tokenizer)


def test_damaged_files_give_value_errors(tmp_path):
    with pytest.raises(ValueError, match=r"no tokenizer\.json"):
        convert(tmp_path)
    definition = train_bpe(by(QWEN2)).to_str()
    for key in ("model", "pre_tokenizer", "added_tokens", "normalizer", "post_processor"):
        for value in (7, [7], "x", {"type": []}):
            (tmp_path / "tokenizer.json").write_text(json.dumps(json.loads(definition) | {key: value}))
            with pytest.raises(ValueError, match="tokenizer"):
                convert(tmp_path)
    (tmp_path / "tokenizer.json").write_text(definition[:100])
    with pytest.raises(ValueError, match=r"tokenizer\.json is not valid JSON"):
        convert(tmp_path)


def spaced(tokens, scores):
    keys = {"model": "llama", "tokens": ["<unk>", "<s>", "</s>", *tokens], "scores": scores[:1] * 3 + scores}
    return from_metadata({f"tokenizer.ggml.{key}": value for key, value in keys.items()})


def test_the_best_score_merges_first_and_of_equals_the_leftmost():
    tokens = ["▁", "a", "b", "ab", "ba"]
    assert spaced(tokens, [0, 0, 0, -2, -1]).encode("aba bab").tokens[1:] == ["▁", "a", "ba", "▁", "ba", "b"]
    assert spaced(tokens, [-1000] * 5).encode("aba bab").tokens[1:] == ["▁", "ab", "a", "▁", "ba", "b"]


def test_sentencepiece_adds_a_space_even_before_a_space():
    assert spaced(["▁", "a", "▁a"], [0, 0, -1]).encode(" a").tokens == ["<s>", "▁", "▁a"]
