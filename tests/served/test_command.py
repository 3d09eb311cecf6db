"""`python -m genlm.backend serve`, as a process."""

import asyncio
import contextlib
import os
import re
import signal
import ssl
import subprocess
import sys
import time

import psutil
import pytest

from genlm.backend import load_model_by_name
from genlm.backend.__main__ import main
from genlm.backend.llm import EngineDeadError, EngineStartError, _serving
from genlm.backend.llm._served import server
from genlm.backend.llm._served.address import Address

from ..support import assert_close, save_adapter, tokens
from ..support.backends import OPTIONS
from ..support.engines import alive, wait_until
from ..support.serving import command

WITHOUT_ENGINES = """
import sys
sys.modules.update(dict.fromkeys(["vllm", "mlx", "mlx_lm", "llama_cpp", "peft"]))
from genlm.backend import load_model_by_name
print(len(load_model_by_name(sys.argv[1]).next_token_logprobs_sync([1])))
"""


@pytest.mark.slow
async def test_a_server_that_goes_silent_and_is_then_stopped(tiny_model):
    with command("serve", tiny_model, "--backend", "mock") as process:
        address = process.stdout.readline().strip()
        assert re.fullmatch(r"ws://127\.0\.0\.1:\d+/\?token=[\w-]{32}", address)
        offline = os.environ | {"HF_HUB_OFFLINE": "1"}
        script = [sys.executable, "-c", WITHOUT_ENGINES, address]
        assert subprocess.check_output(script, env=offline, text=True) == "500\n"
        with load_model_by_name(address) as lm:
            process.send_signal(signal.SIGSTOP)
            start = time.monotonic()
            with pytest.raises(EngineDeadError, match="silent"):
                await lm.next_token_logprobs([1])
            assert time.monotonic() - start < 15
        process.send_signal(signal.SIGCONT)
        process.terminate()
        rest, log = process.communicate(timeout=20)
        assert (process.returncode, rest) == (0, "")
        assert log.count(" connected") == 2 and address.split("=")[1] not in log
        assert "Traceback" not in log
        with pytest.raises(EngineStartError, match="could not connect"):
            load_model_by_name(address)


@pytest.mark.slow
async def test_vllm_over_tls_and_its_death(tiny_model, tmp_path, rng, monkeypatch):
    pem = tmp_path / "server.pem"
    subject = "-subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    make = f"openssl req -x509 -newkey rsa:2048 -nodes {subject} -keyout {pem} -out {pem}"
    subprocess.run(make.split(), check=True, capture_output=True)
    monkeypatch.setenv("GENLM_TOKEN", "a+token/of=my&own")
    flags = "--backend", "vllm", "--cert", pem, "--allow-updates"
    with command("serve", tiny_model, *flags, opts=OPTIONS["vllm"]) as process:
        address = process.stdout.readline().strip()
        assert re.fullmatch(r"wss://127\.0\.0\.1:\d+/", address)
        with pytest.raises(EngineStartError, match="CERTIFICATE_VERIFY_FAILED"):
            load_model_by_name(address)
        monkeypatch.setenv("SSL_CERT_FILE", str(pem))
        with load_model_by_name(address) as lm:
            oracle, context = save_adapter(tiny_model, tmp_path / "a", 0), tokens(rng, 9)
            lm.add_new_lora(tmp_path / "a", "a")
            assert_close(await lm.next_token_logprobs(context, "a"), oracle.row(context))
            children = psutil.Process(process.pid).children(recursive=True)
            next(child for child in children if "EngineCor" in child.name()).kill()
            with pytest.raises(EngineDeadError, match="vLLM engine has died"):
                await asyncio.wait_for(lm.generate(context, 200, stop_ids=[]), 15)
        assert process.wait(30) != 0
        assert "EngineDeadError" in process.stderr.read()
        wait_until(lambda: not alive(children), 10)


def test_listening_beyond_loopback_without_tls_must_be_asked_for(monkeypatch, capsys):
    """It is bound to loopback all the same. The model is absent, so no command gets further."""
    bind, bound = server.socket.create_server, []

    def bind_to_loopback(where, **_):
        bound.append(where[0])
        return bind(("127.0.0.1", 0))

    monkeypatch.setattr(server.socket, "create_server", bind_to_loopback)
    monkeypatch.setattr(server.log, "handlers", [])
    monkeypatch.setattr(server.log, "propagate", True)
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    monkeypatch.setattr(_serving, "own_stdout", contextlib.nullcontext)
    for host in "0.0.0.0", "[::]", "192.0.2.1", "gpu-host.invalid":
        assert main(["serve", "./absent", "--listen", f"{host}:0"]) == 2
        assert "--allow-unencrypted" in capsys.readouterr().err and not bound
    for host, *flags in ["127.0.0.1"], ["localhost"], ["0.0.0.0", "--allow-unencrypted"]:
        assert main(["serve", "./absent", "--listen", f"{host}:0", *flags]) == 2
        assert "absent" in capsys.readouterr().err and bound.pop() == host
    server.Listener(
        Address.parse("wss://0.0.0.0:0"), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    ).close()
