"""A newcomer's first steps with the installed package, on any system: `first_steps.py MODEL`."""

import json
import os
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from pathlib import Path

COMMAND = [sys.executable, "-m", "keras_llm"]
QUESTION = "What is the capital of France?"
SAVE = """
import sys, numpy as np, keras_llm
model = keras_llm.from_pretrained(sys.argv[1], quantize="q8")
question = [{"role": "user", "content": "Who are you?"}]
for _ in range(2):  # Windows does not replace a file that is still open
    model.save("model.keras")
    model.save_gguf("model.gguf")
    model.save_pretrained("folder")
    for name in ("model.keras", "model.gguf", "folder"):
        copy = keras_llm.from_pretrained(name)
        print(copy.chat(question, max_new_tokens=8, temperature=0))
"""


def run(*command, stdin=""):
    done = subprocess.run(command, input=stdin, capture_output=True, encoding="utf-8")
    assert done.returncode == 0, done.stderr
    return done.stdout


def chat(model):
    for _ in range(2):  # the second start loads the kernels without Numba
        reply = run(*COMMAND, "chat", model, "--quantize=q8", "--temperature=0", stdin=QUESTION)
        assert "Paris" in reply, reply


def serve(model):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    body = {"messages": [{"role": "user", "content": QUESTION}], "temperature": 0, "max_tokens": 9}
    request = urllib.request.Request(
        f"http://127.0.0.1:{port}/v1/chat/completions",
        json.dumps(body).encode(),
        {"Content-Type": "application/json"},
    )
    server = subprocess.Popen([*COMMAND, "serve", model, "--quantize=q8", f"--port={port}"])
    try:
        for _ in range(300):
            try:
                reply = urllib.request.urlopen(request, timeout=300).read().decode()
                break
            except OSError:
                assert server.poll() is None
                time.sleep(1)
        assert "Paris" in reply, reply
    finally:
        server.terminate()
        server.wait()


def finetune(model):
    rows = "\ufeffprompt,completion\r\n" + "Who are you?,A hamster.\r\n" * 4
    Path("대화.csv").write_bytes(rows.encode())
    options = "--lora-rank=4 --steps=12 --batch-size=2 --learning-rate=3e-3 --checkpoint-every=4"
    run(*COMMAND, "finetune", model, "--data=대화.csv", "--output=햄스터", *options.split())
    reply = run(*COMMAND, "chat", "햄스터", "--temperature=0", stdin="Who are you?")
    assert "hamster" in reply, reply


def save(model):
    replies = run(sys.executable, "-c", SAVE, "햄스터")
    assert replies.count("hamster") == 6, replies


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        try:
            for step in (chat, serve, finetune, save):
                step(sys.argv[1])
                print(f"{step.__name__}: passed on {sys.platform}", flush=True)
        finally:
            os.chdir(Path.home())
