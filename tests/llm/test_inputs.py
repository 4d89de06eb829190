import itertools
import json

import pytest

from kbench.errors import BadInputError
from kbench.llm import datasets
from kbench.llm.address import parse_address
from kbench.llm.datasets import DatasetRow, read_dataset, read_prompt
from kbench.llm.engines.triton_model import Tensor, TritonModel
from kbench.llm.exchange import Prompt
from kbench.llm.prompts import Prompts
from kbench.llm.settings import GenerationSettings

ROWS = [DatasetRow("Café\u2028語?", 12), DatasetRow('two\n"lines"', 7)]
ENTRIES = [{"prompt": prompt, "output_len": length} for prompt, length in ROWS]
LINES = "\n".join(json.dumps(entry, ensure_ascii=False) for entry in ENTRIES)


@pytest.fixture
def saved(tmp_path):
    def save(content):
        (tmp_path / "file").write_bytes(content if isinstance(content, bytes) else content.encode())
        return tmp_path / "file"

    return save


@pytest.mark.parametrize(
    "content",
    [
        json.dumps(ENTRIES),
        json.dumps(ENTRIES, indent=2).replace("\n", "\r\n").encode("utf-8-sig"),
        LINES,
        LINES.encode("utf-16"),
        "\n" + LINES.replace("\n", "\r\n\r\n") + "\r\n\n",
        "\ufeff" + LINES.replace("\n", "\n\ufeff"),
        "\n".join(json.dumps(entry, indent=2) for entry in ENTRIES),
        LINES.replace("12", "12.0").replace(": 7", ': "7"'),
        LINES.replace('"output_len"', '"id": 3, "output_tokens"').replace("prompt", "Prompt"),
    ],
)
def test_datasets_as_people_save_them(saved, content):
    assert read_dataset(saved(content)) == ROWS


def test_bare_prompts_and_half_an_emoji(saved):
    assert read_dataset(saved(r'["a", "b \ud83d"]')) == [DatasetRow("a"), DatasetRow("b ?")]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (" \n", "has no rows"),
        ("[]", "has no rows"),
        (LINES[:-5], "nor JSON Lines.*line 2"),
        ("prompt,output_len\nhi,3", "nor JSON Lines.*line 1"),
        pytest.param("[" * 100_000, "nor JSON Lines", id="deep"),
        ('[{"input_ids": [1], "output_len": 3}]', "row 1.*vllm_output.json"),
        ('{"prompt": "a"}\n{"conversations": []}', "row 2.*'conversations'"),
        ('[{"prompt": " "}]', "not empty"),
        ('[{"prompt": ["a"]}]', "must be text"),
        ("[3]", "row 1: it is not of the form"),
        ('["é"]'.encode("cp1252"), "save it as UTF-8"),
        *((f'{{"prompt": "a", "output_len": {bad}}}', "whole number") for bad in ("0", "1.5", "true", "NaN", '"x"')),
    ],
)
def test_a_bad_dataset_is_refused_with_its_cause(saved, content, message):
    with pytest.raises(BadInputError, match=message):
        read_dataset(saved(content))


def test_a_file_past_the_limit(saved, monkeypatch):
    monkeypatch.setattr(datasets, "MAX_FILE_BYTES", 10)
    with pytest.raises(BadInputError, match="take a sample"):
        read_dataset(saved(LINES))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_prompt_file_from_any_editor(saved, encoding):
    assert read_prompt(saved("  Café\r\nau lait\r\n".encode(encoding))) == DatasetRow("  Café\nau lait")


def test_prompts_keep_their_text_and_lengths_and_go_round():
    assert list(itertools.islice(Prompts(rows=ROWS, exact=True), 5)) == [*ROWS, *ROWS, ROWS[0]]
    tagged = next(iter(Prompts(rows=ROWS, output_tokens=3)))
    assert (tagged.text.split(" ", 1)[1], tagged.output_tokens) == (ROWS[0].prompt, 3)
    assert len(next(iter(Prompts(words=50))).text.split()) == 50


@pytest.mark.parametrize(
    ("url", "engine", "protocol", "base"),
    [
        ("h:8000", "openai", "chat", "http://h:8000/v1"),
        (" HTTP://h:8000/v1/ ", "openai", "chat", "http://h:8000/v1"),
        ("https://h/api/v1/chat/completions?version=2", "openai", "chat", "https://h/api/v1?version=2"),
        ("http://[::1]:80/v1/completions", "openai", "completions", "http://[::1]:80/v1"),
        ("http://h:8000/v2/", "triton", None, "http://h:8000"),
        ("grpc://h:8001", "triton", "grpc", "grpc://h:8001"),
    ],
)
def test_urls_as_people_type_them(url, engine, protocol, base):
    address = parse_address(url, engine)
    assert (address.protocol, address.url("")) == (protocol, base)


@pytest.mark.parametrize(
    "url", ["", "ftp://h", "http://h:port", "h:99999", "http://[", "a b", "a..b", "http://me:secret@h"]
)
def test_bad_urls(url):
    with pytest.raises(BadInputError, match="URL") as refusal:
        parse_address(url, "openai")
    assert "secret" not in str(refusal.value)


def test_messages_lose_the_key_and_the_address():
    address = parse_address("gpu:8000", "openai", api_key="x")
    assert address.redact("key x exceeds\n max_gpus at gpu:8000") == "key <hidden> exceeds max_gpus at <server>"


def test_messages_lose_paths_and_the_ends_of_a_masked_key():
    redact = parse_address("gpu", "openai").redact
    assert redact("Wrong key: sk-ab12****wxyz.") == "Wrong key: <hidden>."
    assert redact("no `/home/me/llama` or org/name at /v1/models") == "no `.../llama` or org/name at /v1/models"


def test_the_vllm_backend_gets_its_settings_as_json():
    names = ("text_input", "stream", "sampling_parameters", "exclude_input_in_output")
    model = TritonModel([Tensor(name, "BYTES") for name in names], GenerationSettings(top_k=2), streams=True)
    assert model.values(Prompt("hi", 5)) == {
        "text_input": "hi",
        "stream": True,
        "exclude_input_in_output": True,
        "sampling_parameters": '{"max_tokens":5,"top_k":2}',
    }
    assert model.notices() == []


def test_a_key_in_the_urls_query_is_hidden_too():
    redact = parse_address("gpu/v1?version=2&key=abc%2Bdef123", "openai").redact
    assert redact("2 bad keys: abc+def123 and abc%2Bdef123") == "2 bad keys: <hidden> and <hidden>"
