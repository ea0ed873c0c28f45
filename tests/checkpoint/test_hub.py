"""Hub names, against a stand-in for the hub on loopback. The client reads its settings on import, hence processes."""

import hashlib
import json
import shutil
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote

import pytest

from paddle_infer import CheckpointError
from paddle_infer.jobs.outputs.run_settings import difference
from paddle_infer.models.source import find_model
from tests.support.command import assert_refused, run_python

COMMIT, OLD_COMMIT = "a" * 40, "b" * 40
NEEDED = {
    "config.json": b"{}",
    "generation_config.json": b'{"eos_token_id": 1}',
    "tokenizer.json": b'{"a": 1}',
    "tokenizer_config.json": b'{"b": 1}',
    "chat_template.jinja": b"{{ messages }}",
    "preprocessor_config.json": b'{"c": 1}',
    "processor_config.json": b'{"d": 1}',
    "model.safetensors.index.json": b'{"weight_map": {"a": "part1.safetensors", "b": "part2.safetensors"}}',
    "part1.safetensors": b"1",
    "part2.safetensors": b"2",
}
FILES = NEEDED | {"pytorch_model.bin": b"3", "model-fp8.safetensors": b"4"}
PADDLE_SHARDS = {"model_state.pdparams.index.json": b'{"weight_map": {"a": "a.pdparams"}}', "a.pdparams": b"5"}
PADDLE_FILES = {"model_config.json": b"{ }", "sentencepiece.bpe.model": b"9"} | PADDLE_SHARDS
SPLIT = ["big/m-Q8_0-00001-of-00002.gguf", "big/m-Q8_0-00002-of-00002.gguf"]
REPOSITORIES = {
    "owner/model": FILES,
    "owner/torch": {"config.json": b"{}", "pytorch_model.bin": b"3", "training_args.bin": b"6"} | PADDLE_SHARDS,
    "owner/paddle": PADDLE_FILES | {"optimizer.pdparams": b"7"},
    "owner/mamba": {"config.json": b'{"model_type": "mamba"}', "model.safetensors": b"8"},
    "owner/lora": {"adapter_config.json": b"{ }", "config.json": b"{}", "model.safetensors": b"8"},
    "owner/named": {
        "config.json": b'{"transformers_weights": "best[1].safetensors"}',
        "best[1].safetensors": b"1",
        "model.safetensors": b"8",
    },
    "owner/tuned": {
        "adapter_config.json": b'{"peft_type": "LORA", "base_model_name_or_path": "owner/torch", "revision": "v1"}',
        "adapter_model.safetensors": b"1",
        "adapter_model.bin": b"2",
    },
    "owner/quants": dict.fromkeys(["m-F16.gguf", "m-BF16.gguf", "mmproj-F16.gguf", *SPLIT], b"GGUF"),
    "owner/single": {"m.gguf": b"GGUF", "README.md": b"A model"},
    "owner/gated": FILES,
    "owner/denied": FILES,
}
FIND = """
import sys
from paddle_infer.checkpoint.source import find_folder
from paddle_infer.errors import CheckpointError
def check(folder):
    if "mamba" in (folder / "config.json").read_text():
        raise CheckpointError("No mamba.")
for name in sys.argv[1:]:
    try:
        print(find_folder(name, check))
    except ValueError as error:
        print(error)
"""


class Hub(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.server.requests += 1
        name, files = next((item for item in REPOSITORIES.items() if item[0] in self.path), (None, None))
        commit = OLD_COMMIT if "/v1" in self.path or OLD_COMMIT in self.path else COMMIT
        if commit == OLD_COMMIT and "config.json" in files:
            files = files | {"config.json": b'{"old": 1}'}
        if name is None or "/v9" in self.path:
            body, status = b"{}", 503 if "/owner/busy" in self.path else 404
        elif "/tree/" in self.path and not self.server.lists_files:
            body, status = b"{}", 404
        elif "/tree/" in self.path:
            listing = [{"type": "file", "path": n, "size": len(c), "oid": _digest(c)} for n, c in files.items()]
            body, status = json.dumps(listing).encode(), 200
        elif "/resolve/" in self.path and name in ("owner/gated", "owner/denied"):
            body, status = b"{}", 401 if name == "owner/gated" else 403
        elif "/resolve/" in self.path:
            body = files.get(unquote(self.path.partition("/resolve/")[2].partition("/")[2]), b"")
            status = 200 if body else 404
        else:
            body, status = json.dumps({"id": name, "sha": commit}).encode(), 200
        self.send_response(status)
        if status == 401:
            self.send_header("X-Error-Code", "GatedRepo")
        if "/v9" in self.path:
            self.send_header("X-Error-Code", "RevisionNotFound")
        for header in {"Content-Length": len(body), "ETag": _digest(body), "X-Repo-Commit": commit}.items():
            self.send_header(*header)
        self.end_headers()
        return body

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *_):
        pass


def _digest(content):
    return hashlib.sha1(content).hexdigest()


@pytest.fixture
def hub():
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.requests, server.lists_files = 0, True
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


@pytest.fixture
def closed_port():
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        yield reserved.getsockname()[1]


def settings(home, port, offline=False):
    return {
        "HF_HOME": str(home),
        "HF_HUB_CACHE": str(home / "hub"),
        "HF_ENDPOINT": f"http://127.0.0.1:{port}",
        "HF_HUB_OFFLINE": str(int(offline)),
        "HF_TOKEN": "",
        "no_proxy": "127.0.0.1",
    }


def test_a_model_is_used_only_once_it_is_whole(hub, closed_port, tmp_path):
    def find(port, offline=False):
        return run_python("-c", FIND, "owner/model", **settings(tmp_path, port, offline)).out.strip()

    folder = Path(find(hub.server_port))
    assert {file.name: file.read_bytes() for file in folder.iterdir()} == NEEDED
    hub.requests = 0
    assert (find(hub.server_port), hub.requests) == (str(folder), 0)

    for name in ("generation_config.json", "chat_template.jinja", "part2.safetensors"):
        (folder / name).resolve().unlink()
        (folder / name).unlink()
        assert f"lacks {name}, and Hugging Face cannot be reached" in find(closed_port, offline=True)
        assert find(hub.server_port) == str(folder)
        assert (folder / name).read_bytes() == NEEDED[name]

    # As other programs leave it, who fetch single files and no listing.
    shutil.rmtree(folder.parents[1] / "trees")
    (folder / "generation_config.json").unlink()
    assert "may be incomplete" in find(closed_port)


def test_a_mirror_that_lists_no_files_gives_the_whole_model(hub, tmp_path):
    hub.lists_files = False
    outcome = run_python("-c", FIND, "owner/model", "owner/typo", "owner/gated", **settings(tmp_path, hub.server_port))
    folder, typo, gated = outcome.out.splitlines()
    assert {file.name: file.read_bytes() for file in Path(folder).iterdir()} == NEEDED
    assert "does not serve a model of that name" in typo and "is a gated model" in gated


@pytest.mark.parametrize("lists_files", [True, False])
def test_one_kind_of_weights_is_fetched_and_none_for_a_refused_config(hub, tmp_path, lists_files):
    hub.lists_files = lists_files
    names = ("owner/torch", "owner/paddle", "owner/mamba", "owner/lora", "owner/named")
    outcome = run_python("-c", FIND, *names, **settings(tmp_path, hub.server_port))
    torch, paddle, mamba, lora, named = outcome.out.splitlines()
    assert {file.name for file in Path(named).iterdir()} == {"config.json", "best[1].safetensors"}
    assert "holds an adapter" in lora and not list(tmp_path.glob("hub/*lora/snapshots/*/*.safetensors"))
    assert {file.name for file in Path(torch).iterdir()} == {"config.json", "pytorch_model.bin"}
    assert {file.name for file in Path(paddle).iterdir()} == set(PADDLE_FILES)
    assert mamba == "No mamba."
    assert [file.name for file in tmp_path.glob("hub/*mamba/snapshots/*/*")] == ["config.json"]


SOURCES = """
import json, sys
from paddle_infer.engine.factory import EngineFactory
from paddle_infer.jobs.outputs.run_settings import run_settings
from paddle_infer.options import EngineOptions
for model, options in json.loads(sys.argv[1]):
    factory = EngineFactory(model, EngineOptions(**options))
    try:
        source, pinned = factory.source(), factory.pinned()
        assert pinned.source() == source
        found = {"path": str(source.path), "adapter": str(source.adapter), "settings": run_settings(factory, {})}
        print(json.dumps(found | {"pinned": [pinned.model, pinned.options.revision, pinned.options.adapter]}))
    except ValueError as error:
        print(json.dumps(str(error)))
"""


def test_revisions_adapters_and_gguf_files(hub, tmp_path):
    def find(*sources):
        outcome = run_python("-c", SOURCES, json.dumps(sources), **settings(tmp_path, hub.server_port))
        assert outcome.code == 0, outcome.err
        return list(map(json.loads, outcome.out.splitlines()))

    sources = [("owner/torch", {}), ("owner/torch", {"revision": "v1"}), ("owner/tuned", {})]
    sources += [("owner/torch", {"adapter": "owner/tuned@v1"})]
    sources += [(name, {}) for name in ("owner/quants:f16", f"owner/quants/{SPLIT[0]}", "owner/single")]
    wrong = [("owner/torch", {"revision": "v9"}), ("owner/quants", {}), ("owner/quants:Q2_K", {})]
    *found, no_revision, several, no_type = find(*sources, *wrong)
    assert "has no revision 'v9'" in no_revision and "several GGUF" in several and "m-BF16.gguf" in no_type

    new, old, tuned, old_adapter, by_type, split, single = found
    assert Path(old["path"], "config.json").read_text() == '{"old": 1}' and Path(new["path"]).name == COMMIT
    assert "--revision 'v1'" in difference(old["settings"], new["settings"])
    assert (new["pinned"][1], old["pinned"][1]) == (COMMIT, OLD_COMMIT)
    assert (tuned["path"], tuned["pinned"]) == (old["path"], ["owner/torch", OLD_COMMIT, f"owner/tuned@{COMMIT}"])
    assert {file.name for file in Path(tuned["adapter"]).iterdir()} == {
        "adapter_config.json",
        "adapter_model.safetensors",
    }
    assert (old_adapter["path"], Path(old_adapter["adapter"]).name) == (new["path"], OLD_COMMIT)

    snapshot = Path(by_type["path"]).parent
    assert {str(file.relative_to(snapshot)) for file in snapshot.rglob("*.gguf")} == {"m-F16.gguf", *SPLIT}
    assert (Path(split["path"]), Path(single["path"]).name) == (snapshot / SPLIT[0], "m.gguf")
    assert "(weights)" in difference(by_type["settings"], split["settings"])

    hub.requests = 0
    assert (find(*sources), hub.requests) == (found, 0)


def test_an_unsupported_family_stops_the_download(monkeypatch, tmp_path):
    def fetch_model(name, check, *_):
        (tmp_path / "config.json").write_text(json.dumps({"model_type": name}))
        check(tmp_path)
        return tmp_path

    monkeypatch.setattr("paddle_infer.checkpoint.hub.fetch_model", fetch_model)
    assert find_model("opt").path == tmp_path
    with pytest.raises(CheckpointError, match=r"model_type.*mamba"):
        find_model("mamba")


def test_a_wrong_name_is_told_from_an_outage_and_from_a_gate(hub, tmp_path):
    names = ("owner/typo", "owner/busy", "owner/a--b", "owner/gated", "owner/denied")
    outcome = run_python("-c", FIND, *names, **settings(tmp_path, hub.server_port))
    typo, busy, invalid, gated, denied = outcome.out.splitlines()
    assert "is a gated model" in gated and "Ask for access" in gated and "hf auth login" in gated
    assert "denies access" in denied and "gated repositories" in denied
    assert "does not serve a model of that name" in typo
    assert "503" in busy and "Try again" in busy
    assert "neither a folder nor a Hugging Face name" in invalid


@pytest.mark.parametrize("offline", [True, False])
def test_no_network_and_no_cached_model(closed_port, tmp_path, offline):
    outcome = run_python("-m", "paddle_infer", "generate", "Hi", **settings(tmp_path, closed_port, offline))
    assert_refused(outcome, "SmolLM2", "not cached", "cannot be reached")
